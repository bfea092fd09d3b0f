"""`radixlm bench plot`: draws result files against each other. The kind of result chooses the default axes."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from radixlm.errors import StartupError
from radixlm.tools import reports
from radixlm.tools.data_files import read_records

# Each kind of result's x key and y keys. The first whose y keys are in every result is used. Without an x, draw bars.
AXES = (
    ("output_throughput", ("median_tpot_ms", "median_ttft_ms", "p99_itl_ms")),
    ("batch_size", ("prefill_throughput", "median_decode_throughput", "median_decode_latency")),
    ("batch_size", ("output_throughput", "overall_throughput", "latency")),
    (None, ("output_throughput", "total_throughput")),
)
DISTINCTIONS = (
    "run_name",
    "backend",
    "dataset_name",
    "input_len",
    "output_len",
    "random_input_len",
    "random_output_len",
)
FORMATS = (".png", ".svg", ".pdf")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="Results of one kind of benchmark.")
    parser.add_argument("--output", default="plot.png", metavar="FILE", help="PNG, SVG or PDF. Default: plot.png.")
    parser.add_argument("--x", metavar="KEY", help="The result's key for the horizontal axis.")
    parser.add_argument("--y", nargs="+", metavar="KEY", help="A panel for each of these keys.")


def run(options: Namespace) -> None:
    check_picture(options.output)
    stems = [Path(name).stem for name in options.files]
    names = stems if len(set(stems)) == len(stems) else options.files
    files = {
        name: [record.fields for record in read_records([path])]
        for name, path in zip(names, options.files, strict=True)
    }
    draw(files, options.output, options.x, options.y)


def check_picture(path: str) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise StartupError(f"the name of a plot must end in one of {', '.join(FORMATS)}, and {path} does not")
    reports.import_extra("matplotlib", "plotting")


def draw(
    files: Mapping[str, list[reports.Result]], path: str, x: str | None = None, ys: Sequence[str] | None = None
) -> None:
    results = [result for own in files.values() for result in own]
    usual_x, usual_ys = next((axes for axes in AXES if all(_is_figure(key, results) for key in axes[1])), (None, ()))
    x, ys = x or usual_x, ys or usual_ys
    if not ys or not all(_is_figure(key, results) for key in filter(None, (x, *ys))):
        shared = ", ".join(key for key in results[0] if _is_figure(key, results)) or "none"
        raise StartupError(f"--x and --y must name numbers that every result has, and those are: {shared}")

    figure = reports.import_extra("matplotlib.figure", "plotting").Figure((4.4 * len(ys), 3.8), layout="constrained")
    series = split_series(files)
    for panel, y in zip(figure.subplots(1, len(ys), squeeze=False)[0], ys, strict=True):
        for index, (label, own) in enumerate(series.items()):
            _draw_series(panel, index, label.replace("$", r"\$"), own, x, y)
        panel.set(xlabel=_title(x) if x else None, ylabel=_title(y), ylim=(0, None), **({} if x else {"xticks": []}))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with reports.writing(path) as file:
        figure.savefig(file, dpi=130)
    print(f"Plot: {path}")


def split_series(files: Mapping[str, list[reports.Result]]) -> dict[str, list[reports.Result]]:
    """By file, and within one by the settings in which its runs differ."""
    series = defaultdict(list)
    for name, results in files.items():
        keys = [key for key in DISTINCTIONS if len({str(result.get(key)) for result in results}) > 1]
        for result in results:
            series[", ".join([name, *(f"{key} {result.get(key)}" for key in keys)])].append(result)
    return series


def _draw_series(panel: Any, index: int, label: str, results: list[reports.Result], x: str | None, y: str) -> None:
    if x is None:
        panel.bar(index, sum(result[y] for result in results) / len(results), label=label)
        return
    # Past saturation throughput falls again, so a sweep's line follows the load.
    ordered = sorted(results, key=lambda result: result.get("concurrency", 0) if x == AXES[0][0] else result[x])
    panel.plot([result[x] for result in ordered], [result[y] for result in ordered], "o-", label=label)


def _is_figure(key: str, results: list[reports.Result]) -> bool:
    return all(type(result.get(key)) in (int, float) for result in results)


def _title(key: str) -> str:
    unit = "requests/s" if key == "request_throughput" else "tokens/s" if key.endswith("_throughput") else None
    unit = unit or ("ms" if key.endswith("_ms") else "s" if key.endswith("latency") else None)
    words = key.removesuffix("_ms").replace("_", " ")
    return f"{words} ({unit})" if unit else words
