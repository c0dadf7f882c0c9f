"""Rewrites the tables and charts of docs/performance.md from the results in docs/performance/.

Each table follows its heading. One whose rows are in none of the CSV files stays as it is.
The results in h100/ make the tables for that card. Most files in suites/ have tables of their own.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from warploom import bench
from warploom.bench.cases import CEILINGS, LIBRARY
from warploom.bench.points import ceilings_in, sizes_of
from warploom.bench.report import Match, make_report, matches_in
from warploom.files import write_whole

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHARTS = ("gemm.png", "attention.png", "bandwidth.png")
SWITCHES = {"causal": "causal", "transposed_b": "B transposed"}
PEERS = {
    "bfloat16": "Ours in bfloat16",
    "compile": "torch.compile",
    "cublas": "cuBLAS",
    "cublaslt (tanh GELU)": "cuBLASLt",
    "cudnn": "cuDNN",
    "flash-attention-2": "FlashAttention-2",
    "histc": "`torch.histc`",
    "int4pack_mm": "`_weight_int4pack_mm`",
    "pytorch": "PyTorch",
    "philox by hand": "Philox, written out",
    "scaled_mm": "`_scaled_mm`",
    "torch": "PyTorch",
    "triton": "Triton",
    "cuda-naive": "CUDA C++",
    "cuda-vectorised": "CUDA C++",
}
SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
TIMES = "\N{MULTIPLICATION SIGN}"


def table(header: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    first, *others = ("| " + " | ".join(row) + " |\n" for row in (header, *rows))
    rule = "".join("|---:" if side == "r" else "|---" for side in alignment)
    return "".join([first, f"{rule}|\n", *others])


def size(count: int) -> str:
    if count >= 1 << 20 and count.bit_count() == 1:
        return "2" + str(count.bit_length() - 1).translate(SUPERSCRIPTS)
    return str(count)


def shape(row: bench.Row) -> str:
    sizes = sizes_of(row)
    switches = [words for name, words in SWITCHES.items() if sizes.pop(name, 0)]
    return ", ".join([f" {TIMES} ".join(map(size, sizes.values())), *switches])


def cells(match: Match) -> list[str]:
    row, peer = match
    speed = f"{match.speedup:.3f}"
    return [
        f"`{row.kernel}`",
        shape(row),
        row.dtype,
        f"{row.median_us:,.1f}",
        f"{row.rate:,.0f} {row.unit}",
        PEERS.get(peer.contender, peer.contender),
        f"**{speed}**" if match.speedup < 1 else speed,
    ]


def cases(matches: Sequence[Match]) -> str:
    """The kernel has a column if there are several."""
    skip = len({match.row.kernel for match in matches}) == 1
    header = ["Kernel", "Shape", "Dtype", "µs", "Rate", "Fastest peer", "Speed"]
    return table(header[skip:], "lllrrlr"[skip:], [cells(match)[skip:] for match in matches])


def device_matches(rows: Sequence[bench.Row]) -> list[Match]:
    return [match for match in matches_in(rows) if match.row.clock == "device"]


def summary(rows: Sequence[bench.Row]) -> str:
    matches = [match for match in device_matches(rows) if match.row.kernel in LIBRARY]
    speeds = [match.speedup for match in matches]
    worst = max(matches, key=lambda match: match.row.error / match.peer.error)
    excess = worst.row.error / worst.peer.error
    figures = {
        "Geometric mean of the speed": f"{geometric_mean(speeds):.3f}",
        "Cases under 1.00": f"{sum(speed < 1 for speed in speeds)} of {len(speeds)}",
        "Cases whose two medians differ by less than the sum of their spreads": str(
            sum(match.is_close for match in matches)
        ),
        "Greatest error against float64, over the fastest peer's": (
            f"{excess:.2f}, in `{worst.row.kernel}` at {shape(worst.row)}"
        ),
        "The card's [ceilings](bench.md#ceilings)": "; ".join(
            f"`{name}` {row.rate:,.0f} {row.unit}" for name, row in ceilings_in(rows).items()
        ),
    }
    return table(["Measure", "Figure"], "ll", figures.items())


def host_times(rows: Sequence[bench.Row]) -> str:
    times: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        times[row.kernel][row.contender.replace("cublas", "pytorch")] = f"{row.median_us:.1f}"
    columns = {"warploom kernel": "The kernel", "warploom": "The library's function"}
    columns |= {name: PEERS[name] for name in ("triton", "pytorch")}
    lines = [[f"`{kernel}`", *(own[name] for name in columns)] for kernel, own in times.items()]
    return table(["µs", *columns.values()], "lrrrr", lines)


def heading_of(kernel: str) -> str:
    if kernel not in LIBRARY:
        return "Examples"
    return kernel if kernel in ("gemm", "attention") else "Memory-bound kernels"


def tables(rows: Sequence[bench.Row]) -> dict[str, str]:
    """By their headings."""
    groups: defaultdict[str, list[Match]] = defaultdict(list)
    for match in device_matches(rows):
        groups[heading_of(match.row.kernel)].append(match)
    return {heading: cases(own) for heading, own in groups.items()} | {
        "The library in sum": summary(rows),
        "On the host": host_times([row for row in rows if row.clock == "host"]),
    }


def h100_tables(rows: Sequence[bench.Row]) -> dict[str, str]:
    losses = [match for match in device_matches(rows) if match.speedup < 1]
    losses.sort(key=lambda match: match.speedup)
    return {"On an H100": summary(rows), "Its losses": cases(losses)}


def variants(rows: Sequence[bench.Row]) -> str:
    """The head sizes take one row for each mask."""
    groups: defaultdict[str, list[Match]] = defaultdict(list)
    for match in matches_in(rows):
        groups[re.sub(r"/d\d+$", "/d*", match.row.kernel)].append(match)

    def span(numbers: Iterable[float], style: str) -> str:
        ordered = sorted(numbers)
        return " to ".join(dict.fromkeys(format(x, style) for x in (ordered[0], ordered[-1])))

    lines = [
        [
            f"`{name}`",
            span((match.row.rate for match in own), ",.0f"),
            PEERS.get(peer := own[0].peer.contender.removesuffix(", unchecked"), peer),
            span((match.speedup for match in own), ".3f"),
        ]
        for name, own in groups.items()
    ]
    return table(["Case", "TFLOP/s", "Fastest peer", "Speed"], "lrlr", lines)


def workloads(rows: Sequence[bench.Row]) -> str:
    def sizes(row: bench.Row) -> str:
        """A shape that is only a tuple has no named sizes."""
        return shape(row) or f" {TIMES} ".join(re.findall(r"\d+", row.shape))

    lines = [[f"`{x.row.kernel}`", sizes(x.row), *cells(x)[3:]] for x in matches_in(rows)]
    return table(["Case", "Shape", "µs", "Rate", "Fastest peer", "Speed"], "llrrlr", lines)


def gradients(rows: Sequence[bench.Row]) -> str:
    """Every peer has its speed, since the hand-written kernel is one."""
    lines = []
    for ours in (row for row in rows if not row.peer):
        peers = (row for row in rows if row.peer and row.kernel == ours.kernel)
        speeds = {PEERS.get(x.contender, x.contender): x.median_us / ours.median_us for x in peers}
        against = (
            f"{x:.3f} {name}" if x >= 1 else f"**{x:.3f}** {name}" for name, x in speeds.items()
        )
        rate = f"{ours.rate:,.0f} {ours.unit}"
        lines.append([f"`{ours.kernel}`", f"{ours.median_us:,.1f}", rate, "; ".join(against)])
    return table(["Case", "µs", "Rate", "Speed against each peer"], "lrrl", lines)


def spread(matches: Sequence[Match]) -> list[str]:
    speeds, worst = [x.speedup for x in matches], min(matches, key=lambda match: match.speedup)
    counts = (str(count) for count in (len(speeds), sum(speed < 0.9 for speed in speeds)))
    return [*counts, f"{geometric_mean(speeds):.3f}", f"{worst.speedup:.3f}, `{worst.row.kernel}`"]


def spreads(groups: Mapping[str, Sequence[Match]]) -> str:
    lines = [[name, *spread(matches)] for name, matches in groups.items()]
    return table(["", "Cases", "Under 0.90", "Geometric mean", "Worst"], "lrrrl", lines)


def workloads_in_sum(rows: Sequence[bench.Row]) -> str:
    matches = matches_in(rows)
    firsts = {x.row.kernel.partition("/")[0]: x for x in reversed(matches)}
    return spreads({"All": matches, "The first size of each kernel": [*firsts.values()]})


def layers(rows: Sequence[bench.Row]) -> str:
    """The cases' names end in their kind and their tokens."""
    matches = [match for match in matches_in(rows) if match.peer]
    groups = {"All": matches}
    for kind in "forward", "input_gradient", "weight_gradient":
        groups[kind.replace("_", " ").capitalize()] = [x for x in matches if kind in x.row.kernel]
    for low, high in (1, 128), (129, 2048), (2049, 16384):
        groups[f"{low:,} to {high:,} tokens"] = [
            x for x in matches if low <= int(x.row.kernel.rpartition("_")[2]) <= high
        ]
    groups["Rows of multiples of 16 bytes"] = [
        x for x in matches if not re.search(r"(gpt2|bert|whisper).*_head_", x.row.kernel)
    ]
    return spreads(groups)


def results_in(directory: Path) -> list[bench.Row]:
    rows = [row for path in sorted(directory.glob("*.csv")) for row in bench.read_csv(path)]
    if bad := next((row for row in rows if row.status != "ok" and not row.peer), None):
        sys.exit(f"{bad.kernel} at {bad.shape} has no time to publish: {bad.status}")
    return rows


def rewritten(page: str, by_heading: dict[str, str]) -> str:
    for heading, new in by_heading.items():
        old = re.search(rf"^##+ {heading}\n(?:(?![#|]).*\n)*((?:\|.*\n)+)", page, re.M)
        if not old:
            sys.exit(f"the page has no table under the heading {heading!r}")
        page = page[: old.start(1)] + new + page[old.end(1) :]
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=PAGE)
    parser.add_argument("--check", action="store_true", help="only say if a table would change")
    options = parser.parse_args()
    directory, text = options.page.with_suffix(""), options.page.read_text("utf-8")
    rows = results_in(directory)
    suites = {path.stem: bench.read_csv(path) for path in directory.glob("suites/*.csv")}
    others = {
        "Variants": variants(suites["variants"]),
        "fp8 and 4-bit weights": workloads(suites["low_precision"]),
        "The workloads in sum": workloads_in_sum(suites["workloads"] + suites["low_precision"]),
        "Workloads": workloads(suites["workloads"]),
        "Decoder steps": workloads(suites["models"]),
        "Gradients": gradients(suites["gradients"]),
        "Linear layers": layers(suites["layers"]),
    }
    new = rewritten(text, tables(rows) | others | h100_tables(results_in(directory / "h100")))
    if options.check:
        sys.exit(f"{options.page} differs from its results" if new != text else 0)
    report = make_report([row for row in rows if row.kernel in (*LIBRARY, *CEILINGS)])
    for chart in CHARTS:
        write_whole(directory / chart, report[chart])
    write_whole(options.page, new)


if __name__ == "__main__":
    main()
