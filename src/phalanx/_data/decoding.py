"""From a file's bytes to its text."""

import codecs
import re
import unicodedata

import charset_normalizer

from phalanx._data.raw import Options
from phalanx.errors import PhalanxError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_GUESSES = ["gb18030", "cp932", "big5", "cp949", "cp1251", "cp1252"]
_SAMPLE = 1 << 20


def decode(source: str, content: bytes, options: Options) -> str:
    """The text in composed form, with \\n for every line break."""
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    encoding = marked or options.encoding or _guess(content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise PhalanxError(
            f"Unknown encoding {encoding!r}. Try utf-8, gb18030 or cp1252."
        ) from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise PhalanxError(
            f"{source}, line {line} is not valid {encoding}: the file is damaged, mixes encodings "
            "or is not text. If you know its encoding, give --encoding."
        ) from None
    if not (marked or options.encoding or encoding == "utf-8"):
        options.notes.append(f"{source} was read as {encoding}; --encoding overrides that.")
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PhalanxError(f"{source}, line {line} holds a NUL byte: it is not a table or text.")
    return unicodedata.normalize("NFC", text.replace("\r", "\n").removesuffix("\x1a"))


def _guess(content: bytes) -> str:
    """A detector alone mistakes a few accents for Chinese, and damaged UTF-8 for anything."""
    even, odd = content[:_SAMPLE:2].count(0), content[1:_SAMPLE:2].count(0)
    if max(even, odd) > 1 and max(even, odd) > min(len(content), _SAMPLE) // 200:
        return "utf-16-be" if even > odd else "utf-16-le"
    text = content.decode("utf-8", "replace")
    errors = text.count("\ufffd")
    if not errors or len(text) - len(text.encode("ascii", "ignore")) > 4 * errors:
        return "utf-8"
    sample = b"\n".join(line for line in content.split(b"\n") if not line.isascii())
    sample = sample[:_SAMPLE].rpartition(b"\n")[0] if len(sample) > _SAMPLE else sample
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if runs.count(1) >= len(runs) * 0.75:
        return "cp1252"
    found = charset_normalizer.from_bytes(sample, cp_isolation=_GUESSES, threshold=1.0)
    least = min((match.chaos for match in found), default=0.0)
    plausible = [match for match in found if match.chaos <= least + 0.05]
    plausible.sort(key=lambda match: (-round(match.coherence, 1), _GUESSES.index(match.encoding)))
    return plausible[0].encoding if plausible else "utf-8"
