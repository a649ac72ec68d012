"""`phalanx aggregate` on adapters, on bfloat16, and beside mergekit's linear merge.

mergekit pins its own libraries. Install it apart, and name its mergekit-yaml in MERGEKIT.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from timing import show

PHALANX = [sys.executable, "-m", "phalanx", "aggregate"]
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured(line: list[object], out: Path, turns: int = 3) -> list[str]:
    """The least seconds, and the peak resident MB."""
    found = []
    for _ in range(turns):
        shutil.rmtree(out, ignore_errors=True)
        started, whole = time.perf_counter(), [sys.executable, "-c", _MEASURE, *map(str, line)]
        done = subprocess.run(whole, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        found.append((time.perf_counter() - started, int(done.stdout) * 1024 / 1e6))
    return [f"{min(found)[0]:.1f}", f"{min(found)[1]:,.0f}"]


def llama(width: int, inner: int, layers: int) -> dict[str, tuple[int, int]]:
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = width, inner
    return {f"model.layers.{k}.{name}": s for k in range(layers) for name, s in shapes.items()}


def saved(folder: Path, stem: str, tensors: dict[str, np.ndarray], config: object) -> Path:
    folder.mkdir()
    save_file(tensors, folder / f"{stem}model.safetensors", {"format": "pt"})
    (folder / f"{stem}config.json").write_text(json.dumps(config))
    return folder


def adapters() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        sites, out = [], Path(name, "out")
        for k in range(20):
            tensors = {
                f"base_model.model.{module}.lora_{side}.weight": rng.standard_normal(shape, "f4")
                for module, (rows, columns) in llama(4096, 11008, 32).items()
                for side, shape in (("A", (16, columns)), ("B", (rows, 16)))
            }
            sites.append(saved(Path(name, str(k)), "adapter_", tensors, {"r": 16}))
        line = [*PHALANX, *sites, "--rule=multi_krum", "--f=4", "--out", out]
        row = ["20 adapters of rank 16, on all 224 matrices", *measured(line, out, 1)]
    show("multi_krum, for a model of 7 billion weights", ["Inputs", "s", "Peak MB"], [row])


def checkpoints() -> None:
    rng, rows, width, inner, layers = np.random.default_rng(0), [], 1024, 2816, 12
    shapes = {f"{name}.weight": shape for name, shape in llama(width, inner, layers).items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (32_000, width))
    norms = [
        f"layers.{k}.{n}_layernorm" for k in range(layers) for n in ("input", "post_attention")
    ]
    shapes |= {f"model.{name}.weight": (width,) for name in (*norms, "norm")}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 32_000}
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    for dtype in map(np.dtype, (np.float32, ml_dtypes.bfloat16)):
        with tempfile.TemporaryDirectory() as name:
            out, plan, folders = Path(name, "out"), Path(name, "plan.yaml"), []
            for k in range(6):
                tensors = {key: rng.random(s, "f4").astype(dtype) for key, s in shapes.items()}
                folders.append(saved(Path(name, str(k)), "", tensors, config))
            base, *sites = folders
            ours = [*PHALANX, *sites, "--out", out]
            lines = {
                "mean": [*ours, "--rule=mean"],
                "trimmed_mean": [*ours, "--rule=trimmed_mean", "--f=1"],
                "trimmed_mean, --base": [*ours, "--rule=trimmed_mean", "--f=1", "--base", base],
            }
            if peer := os.environ.get("MERGEKIT"):
                models = [{"model": str(site), "parameters": {"weight": 1}} for site in sites]
                plan.write_text(json.dumps({"merge_method": "linear", "models": models}))
                lines["mergekit, linear"] = [peer, plan, out, "--no-copy-tokenizer"]
            rows += [[dtype.name, label, *measured(line, out)] for label, line in lines.items()]
    show("Five models of 220 million weights", ["Type", "Merge", "s", "Peak MB"], rows)
