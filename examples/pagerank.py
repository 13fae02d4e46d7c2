"""PageRank of a sparse graph. Each `run(plan)` does several rounds, with no Python between them."""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import pykernels as pk
import scheduler

DAMPING, TOLERANCE = 0.85, 1e-10
ROUNDS_A_RUN, MOST_RUNS = 10, 100


def random_graph(nodes: int = 200_000, links_each: int = 8) -> pk.SparseMatrix:
    """A few pages draw most of the links, as on the web."""
    targets = (nodes * np.random.default_rng(0).random(nodes * links_each) ** 3).astype(np.int64)
    starts = np.arange(nodes + 1) * links_each
    return pk.SparseMatrix.from_csr(np.ones(len(targets)), targets, starts, (nodes, nodes))


def read_graph(path: str) -> pk.SparseMatrix:
    """An entry (i, j) is a link from i to j, whose weight is the entry's magnitude."""
    matrix = pk.SparseMatrix.load(path).to_scipy()
    if matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"{path} is {matrix.shape}, but a graph's matrix must be square and not empty")
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{path} has a weight that is infinite or NaN")
    return pk.SparseMatrix(abs(matrix), dtype="float64")


def pagerank_program(links: pk.SparseMatrix) -> scheduler.Program:
    nodes = links.shape[0]
    outgoing = links @ np.ones(nodes)
    p = scheduler.Program()
    share = p.constant(np.divide(1, outgoing, out=np.zeros(nodes), where=outgoing > 0))
    rank = p.state("rank", np.full(nodes, 1 / nodes))
    change = p.buffer((), "float64")
    with p.loop(ROUNDS_A_RUN) as loop:
        followed = p.spmv(links.T, rank * share, alpha=DAMPING)
        updated = followed + (1 - p.sum(followed)) / nodes  # Whoever follows no link jumps anywhere.
        difference = updated - rank
        p.sqrt(p.sum(difference * difference), out=change)
        rank[...] = updated
        loop.until(change, below=TOLERANCE)
    p.output("change", change)
    p.output("rounds", loop.count)
    return p


def converge(plan: scheduler.Plan, title: str) -> tuple[NDArray[Any], int]:
    """The ranks, and the number of rounds that they took."""
    rounds = 0
    with tqdm(desc=title, unit=" rounds") as progress:
        for _ in range(MOST_RUNS):
            results = scheduler.run(plan)
            done, change = int(results["rounds"]), float(results["change"])
            rounds += done
            progress.set_postfix(change=f"{change:.1e}", refresh=False)
            progress.update(done)
            if change < TOLERANCE:
                return np.array(plan.state["rank"]), rounds
    raise RuntimeError(f"the ranks did not settle in {rounds} rounds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", help="a square matrix (.mtx, .mtx.gz or .npz); else a random graph"
    )
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    options = parser.parse_args()
    device = options.device or ("cuda" if "cuda:0" in pk.devices() else "cpu")
    try:
        links = read_graph(options.file) if options.file else random_graph()
        program = pagerank_program(links)
        plain, optimized = (scheduler.compile(program, device, optimize=choice) for choice in (False, True))
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))

    table = [f"{'':16}{'time a round':>13}{'commands':>10}{'working memory':>16}"]
    for title, plan, nbytes, meaning in (
        ("without passes", plain, plain.memory.lower_bound, "the peak of the live values"),
        ("with passes", optimized, optimized.memory.arena, "the plan's arena"),
    ):
        start = time.perf_counter()
        rank, rounds = converge(plan, title)
        each = 1000 * (time.perf_counter() - start) / rounds
        table.append(f"{title:16}{each:10.3f} ms{len(plan.commands):10}{nbytes / 1024:12,.0f} KiB  {meaning}")

    print(f"{links.shape[0]:,} nodes and {links.nnz:,} links settled in {rounds} rounds on {plan.device}.")
    print("The highest ranks:")
    for node in np.argsort(-rank, kind="stable")[:5]:
        print(f"  row {node + 1:<10}{rank[node]:.6f}")
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
