"""LoRA fine-tuning of distilgpt2 by 10 clients, of which 2 attack. It needs the `hf` extra.

    python reproductions/distilgpt2.py AG_NEWS.csv

Each run's adapter is then loaded in PEFT, which works out the test loss for itself.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import phalanx

SETTINGS = {
    "model": "hf(name='distilbert/distilgpt2', lora=8)",
    "objective": "language_model",
    "clients": 10,
    "byzantine": 2,
    "rounds": 25,
    "eval_every": 25,
    "batch_size": 4,
    "lr": 0.5,
    "length": 32,
}


def loss_in_peft(folder: Path, texts: list[str]) -> float:
    model = AutoPeftModelForCausalLM.from_pretrained(folder).eval()
    tokeniser, total, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for lo in range(0, len(texts), 20):
        options = {"padding": True, "truncation": True, "max_length": SETTINGS["length"]}
        x = tokeniser(texts[lo : lo + 20], return_tensors="pt", **options)
        labels = x["input_ids"].masked_fill(x["attention_mask"] == 0, -100)
        with torch.no_grad():
            places = int((labels[:, 1:] >= 0).sum())
            total, count = total + float(model(**x, labels=labels).loss) * places, count + places
    return total / count


def main(path: str) -> None:
    started = time.perf_counter()
    rows = pd.read_csv(path, header=None).sample(frac=1, random_state=0)
    texts = (rows[1] + " " + rows[2]).str.split().str.join(" ").tolist()
    print("| Rule | Attack | Perplexity | Loss | Loss in PEFT |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        data = {"data": Path(name, "train.txt"), "test_data": Path(name, "test.txt")}
        for file, own in zip(data.values(), (texts[300:], texts[:300]), strict=True):
            file.write_text("\n".join(own), "utf-8")
        untrained = phalanx.run(**SETTINGS | data | {"rounds": 1, "lr": 1e-12})
        print(f"| untrained | | {untrained.perplexity:.1f} | {untrained.loss:.4f} | |")
        for rule in ("mean", "nnm+trimmed_mean"):
            for attack in ("none", "ipm(10)", "label_flip"):
                run = phalanx.run(**SETTINGS | data, rule=rule, attack=attack, out=name)
                figures = "diverged | | "
                if not run.diverged:
                    theirs = loss_in_peft(Path(name, "adapter"), texts[:300])
                    figures = f"{run.perplexity:.4g} | {run.loss:.4f} | {theirs:.4f}"
                print(f"| {rule} | {attack} | {figures} |", flush=True)
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
