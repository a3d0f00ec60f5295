"""What the experiments share: a sweep with a progress bar, a training loop, and saving."""

import itertools
import json
import math
import platform
import time
from importlib.metadata import version
from pathlib import Path

import torch
from charts import draw
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import normkit as nk

RESULTS = Path(__file__).with_name("results")


def sweep(run, names, settings, seeds):
    """`run(name, setting)` once for each seed, as `{name: {setting: [result, ...]}}`."""
    torch.set_num_threads(1)
    nk.set_num_threads(1)
    results = {name: {setting: [] for setting in settings} for name in names}
    for name, setting, seed in tqdm(list(itertools.product(names, settings, range(seeds)))):
        torch.manual_seed(seed)
        results[name][setting].append(run(name, setting))
    return results


def across(results, key):
    """Each name's `key` as one curve for each seed, over the settings."""
    return {
        name: [[run[key] for run in runs] for runs in zip(*settings.values(), strict=True)]
        for name, settings in results.items()
    }


def at(results, setting, key):
    """Each name's `key` for each seed, at one setting."""
    return {name: [run[key] for run in settings[setting]] for name, settings in results.items()}


def split(count):
    """The indices of the training examples, and of the quarter that is held out."""
    order = torch.randperm(count)
    return order[count // 4 :], order[: count // 4]


def train(model, optimizer, examples, labels, batch_size, epochs):
    """`model` takes the indices of a batch. The learning rate falls linearly to zero."""
    steps = len(examples) // batch_size
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps * epochs)
    for _ in range(epochs):
        shuffled = examples[torch.randperm(len(examples))]
        for batch in shuffled[: steps * batch_size].view(steps, batch_size):
            optimizer.zero_grad()
            cross_entropy(model(batch), labels[batch]).backward()
            optimizer.step()
            schedule.step()


def percent_wrong(logits, labels):
    return 100 * (logits.argmax(1) != labels).float().mean().item()


def chart(x, series, **axes):
    return {"x": list(x), "series": series, "axes": axes}


def save(script, charts, columns):
    """Write the figures as JSON and the plot as SVG. `columns` is `{heading: {name: seeds}}`."""
    report = {
        "versions": {name: version(name) for name in ("normkit", "torch", "scikit-learn")}
        | {"Python": platform.python_version()},
        "cpu_seconds": round(time.process_time()),
        "charts": _rounded(charts),
        "columns": _rounded(columns),
    }
    path = RESULTS / Path(script).with_suffix(".json").name
    path.write_text(json.dumps(report) + "\n")

    figure = Figure(figsize=(4.5 * len(charts), 3.8), layout="constrained")
    for index, each in enumerate(report["charts"].values()):
        draw(figure.add_subplot(1, len(charts), index + 1), each)
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
    print(f"Wrote {path} and {path.with_suffix('.svg')}")


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
