"""How fast the dashboard answers on a large live run, and on a tenth of it. Synthetic.

    python benchmarks/dashboard.py [--steps N] [--steps-per-file N] [--visits N]

A step has 100 turns: 4 groups of 5 episodes of 5 turns, against league members. A prompt has 1,000
characters and 250 tokens. Every 100th step has an evaluation of 20 episodes. The files have the
real schema and encoding, and differ only in their ids, steps, versions and outcomes.

The real command serves each run. Before every visit the run logs another step, and writes a file
when one is due, so no answer can come from a cache of the last. A visit is all the requests that
the page makes, over HTTP, without the browser's drawing. CPU is the server's, in all its threads.
"""

import argparse
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
from tokenizers import Tokenizer, models

from tiltyard.records.arrow import SCHEMAS
from tiltyard.records.episodes import ChatMessage, Episode, Event, Seat, Turn
from tiltyard.records.recorder import write_parquet_file
from tiltyard.records.run_directory import RunDirectory

GROUPS_PER_STEP, GROUP_SIZE, TURNS_PER_EPISODE = 4, 5, 5
EPISODES_PER_STEP = GROUPS_PER_STEP * GROUP_SIZE
EVALUATE_EVERY, MEMBER_EVERY = 100, 20
ROLES = ("first", "second")
WORDS = [f"w{index}" for index in range(50_000)]
ROLE_FAMILIES = ("reward", "win_rate", "turns", "illegal", "cut_off", "reply_tokens")
FAULTS = ("illegal/", "cut_off/")
POLICY_FAMILIES = ("signal", "learning_rate", "tokens", "nodes", "updates", "loss", "entropy", "kl")
METRIC_KEYS = [
    *(f"{name}/{role}" for name in ROLE_FAMILIES for role in ROLES),
    *(f"{name}/main" for name in (*POLICY_FAMILIES, "grad_norm", "clipped", "capped")),
    *(f"game/metric{index}" for index in range(12)),
    *(f"seconds/{name}" for name in ("step", "learner", "waiting", "workers_idle")),
    *("episodes", "sampled_tokens", "staleness", "tokens_per_second", "workers", "restarts"),
]
EVALUATION_KEYS = [
    f"{tag}{baseline}{key}{end}"
    for tag in ("", "tag/level=0/", "tag/level=1/", "tag/level=2/")
    for baseline in ("", "base/", "vs_base/")
    for key in METRIC_KEYS
    if key.startswith(("reward/", "win_rate/", "game/"))
    for end in ("", "/low", "/high")
]
Request = tuple[str, dict[str, object]]


class SyntheticRun:
    """A run that grows by one step at a time."""

    def __init__(self, path: Path, steps: int, steps_per_file: int) -> None:
        self.path, self.step, self._steps_per_file = path, 0, steps_per_file
        self._rng, self._episodes = random.Random(0), []
        for directory in ("episodes", "turns", "tokenizer"):
            (path / directory).mkdir(parents=True)
        RunDirectory(path).update_info(id=path.name, state="running", attempts=[])
        config = {"game": {"name": "g"}, "model": {"name": "m"}, "train": {"steps": 2 * steps}}
        (path / "config.toml").write_text(tomli_w.dumps(config))
        vocabulary = models.WordLevel({word: index for index, word in enumerate(WORDS)}, WORDS[0])
        Tokenizer(vocabulary).save(str(path / "tokenizer/tokenizer.json"))
        rows = [
            asdict(self._make_turn(index % TURNS_PER_EPISODE))
            for index in range(10 * EPISODES_PER_STEP * TURNS_PER_EPISODE)
        ]
        self._turns = pa.Table.from_pylist(rows, SCHEMAS[Turn])
        self._add_evaluation()

    def advance_step(self) -> None:
        self.step += 1
        self._log_row("metrics.jsonl", METRIC_KEYS)
        for group in range(GROUPS_PER_STEP):
            version = self._rng.randrange(0, self.step, MEMBER_EVERY)
            opponent = Seat(ROLES[1], ROLES[1], "league:main", version)
            for index in range(GROUP_SIZE):
                self._add_episode("train", f"{group:04d}", index, opponent)
        if self.step % EVALUATE_EVERY == 0:
            self._add_evaluation()
        if self.step % self._steps_per_file == 0:
            self._write_files()

    def _add_evaluation(self) -> None:
        self._log_row("evals.jsonl", EVALUATION_KEYS, suite="default", episodes=EPISODES_PER_STEP)
        for index in range(EPISODES_PER_STEP):
            self._add_episode(
                "eval", f"default-{index:04d}", 0, Seat(ROLES[1], ROLES[1], "script:s")
            )

    def _log_row(self, name: str, keys: list[str], **extra_fields: object) -> None:
        values = {key: self._rng.random() * (not key.startswith(FAULTS)) for key in keys}
        row = {"step": self.step} | values | extra_fields
        with (self.path / name).open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _add_episode(self, split: str, group: str, index: int, opponent: Seat) -> None:
        group, score = f"{split}-{self.step:06d}-{group}", float(self._rng.random() < 0.6)
        episode = Episode(
            *(f"{group}-{index:03d}", group, self.step, split, "g", self._rng.getrandbits(52)),
            returns=dict(zip(ROLES, (score, -score), strict=True)),
            scores=dict(zip(ROLES, (score, 1 - score), strict=True)),
            tags={"level": "rare" if self.step == 5 else str(index % 3)},
        )
        seats = [vars(Seat(ROLES[0], ROLES[0], "policy:main", self.step)), vars(opponent)]
        events = [
            vars(Event(index, f"Something happens at turn {index}.", None))
            for index in range(TURNS_PER_EPISODE)
        ]
        self._episodes.append(vars(episode) | {"seats": seats, "events": events})

    def _make_turn(self, index: int) -> Turn:
        ids = [self._rng.randrange(len(WORDS)) for _ in range(270)]
        prompt, reply = (
            " ".join(WORDS[index] for index in token_ids) for token_ids in (ids[:250], ids[250:])
        )
        role = ROLES[index % 2]
        return Turn(
            *("", index, role, index // 2, role, ("policy:main", "league:main")[index % 2]),
            messages=(ChatMessage("user", prompt[:1000]),),
            prompt_ids=tuple(ids[:250]),
            reply=reply,
            reply_ids=tuple(ids[250:]),
            logprobs=tuple(-self._rng.random() for _ in range(20)),
            temperature=1.0,
            advantage=self._rng.gauss(),
        )

    def _write_files(self) -> None:
        name = f"{self.step // self._steps_per_file:06d}.parquet"
        ids = pa.array(
            episode["episode_id"] for episode in self._episodes for _ in range(TURNS_PER_EPISODE)
        )
        turns = pa.concat_tables([self._turns] * (len(ids) // len(self._turns) + 1))[: len(ids)]
        episodes = pa.Table.from_pylist(self._episodes, SCHEMAS[Episode])
        write_parquet_file(episodes, self.path / "episodes" / name)
        write_parquet_file(turns.set_column(0, "episode_id", ids), self.path / "turns" / name)
        self._episodes = []


def build_page_requests(steps: int, rng: random.Random) -> dict[str, list[Request]]:
    step = rng.randrange(1, steps)
    episode = {"step": step, "id": f"train-{step:06d}-0001-002"}
    repeats = [
        {"step": eval_step, "id": f"eval-{eval_step:06d}-default-{step % 20:04d}-000"}
        for eval_step in (0, steps)
    ]
    cell = {"first": steps // 2, "last": steps * 6 // 10, "members": f"1-{steps // 10}"}
    return {
        "Overview": [("overview", {}), ("findings", {})],
        "Health": [("findings", {}), ("health", {})],
        "Replays": [("replays", {})],
        "Replays: role, outcome": [("replays", {"role": "first", "outcome": "lost"})],
        "Replays: one step": [("replays", {"first": step, "last": step})],
        "Replays: a rare tag": [("replays", {"tag": "level=rare"})],
        "Replays: a league cell": [("replays", cell | {"opponent": "league:main"})],
        "An episode, and a turn": [("episode", episode), ("turn", episode | {"seat": "first"})],
        "A group": [("group", episode)],
        "Before and after": [("twins", repeats[0]), *(("episode", seed) for seed in repeats)],
        "League": [("league", {})],
        "System": [("system", {})],
        "Compare": [("runs", {}), ("compare", {"runs": "run"})],
        "Search: text that is nowhere": [("replays", {"text": "nowhere"})],
        "Search: an illegal move, where there is none": [("replays", {"outcome": "illegal"})],
    }


class BenchmarkServer:
    """A dashboard process that serves a synthetic run, and the durations of the visits to it."""

    def __init__(self, stack: ExitStack, steps: int, steps_per_file: int) -> None:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run"
        self._steps, self._rng = steps, random.Random(0)
        self._run = SyntheticRun(path, steps, steps_per_file)
        self.cpu_ms: dict[str, list[float]] = defaultdict(list)
        self.wall_ms: dict[str, list[float]] = defaultdict(list)
        while self._run.step < steps:
            self._run.advance_step()
        files = list(path.glob("turns/*"))
        turns = sum(pq.read_metadata(file).num_rows for file in files)
        size = sum(file.stat().st_size for file in path.rglob("*"))
        print(f"{steps:,} steps: {turns:,} turns in {len(files):,} files, {size / 1e6:,.0f} MB")

        start_time = time.perf_counter()
        command = [sys.executable, "-m", "tiltyard", "dashboard", str(path), "--port", "0"]
        self._server = stack.enter_context(psutil.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(self._server.terminate)
        self._url = re.findall(r"http\S+", self._server.stdout.readline())[0]
        print(
            f"Started in {time.perf_counter() - start_time:.1f} s, "
            f"with {self._get_cpu_seconds():.1f} s of CPU"
        )

    def visit_page(self, page: str) -> None:
        self._run.advance_step()
        requests = [("status", {}), *build_page_requests(self._steps, self._rng)[page]]
        start_cpu, start_time = self._get_cpu_seconds(), time.perf_counter()
        for route, values in requests:
            with urlopen(
                f"{self._url}api/{route}?{urlencode(values | {'run': 'run'})}"
            ) as response:
                if problem := json.load(response).get("problem"):
                    raise RuntimeError(problem)
        self.wall_ms[page].append(1000 * (time.perf_counter() - start_time))
        self.cpu_ms[page].append(1000 * (self._get_cpu_seconds() - start_cpu))

    def get_peak_megabytes(self) -> float:
        status = Path(f"/proc/{self._server.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6

    def _get_cpu_seconds(self) -> float:
        return sum(self._server.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10_000, help="A multiple of 1,000.")
    parser.add_argument("--steps-per-file", type=int, default=10, help="A divisor of steps / 10.")
    parser.add_argument("--visits", type=int, default=20)
    options = parser.parse_args()
    with ExitStack() as stack:
        small, large = (
            BenchmarkServer(stack, options.steps // divisor, options.steps_per_file)
            for divisor in (10, 1)
        )
        print("\n| page | CPU, a tenth | CPU | ratio | wall, a tenth | wall | ratio | longest |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for page in build_page_requests(options.steps, random.Random(0)):
            # Interleaved, so that other load on the machine affects both equally.
            for _ in range(1 if page.startswith("Search") else options.visits):
                small.visit_page(page)
                large.visit_page(page)
            pairs = (small.cpu_ms, large.cpu_ms), (small.wall_ms, large.wall_ms)
            means = ([statistics.fmean(times[page]) for times in pair] for pair in pairs)
            cells = " | ".join(
                f"{small_ms:.0f} | {large_ms:.0f} | {large_ms / (small_ms or math.nan):.1f}"
                for small_ms, large_ms in means
            )
            print(f"| {page} | {cells} | {max(large.wall_ms[page]):.0f} |")
        print(
            f"\nPeak memory: {small.get_peak_megabytes():.0f} "
            f"and {large.get_peak_megabytes():.0f} MB"
        )


if __name__ == "__main__":
    main()
