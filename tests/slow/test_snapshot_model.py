"""Random writes, checkpoints, rollbacks, forks, pauses and crashes, against a model."""

import contextlib
import copy
import os
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import page_keeper
from support.guest import out
from support.page_keeper import AREAS, PAGES, content

from sandboxd import Sandbox, SandboxdError, Template

SEED = int(os.environ.get("MODEL_SEED", "1"))
STEPS = int(os.environ.get("MODEL_STEPS", "500"))
TIMEOUT = 86400
MOST_SANDBOXES, MOST_SNAPSHOTS = 4, 12


class World:
    """A model has, for each area, the number of each page."""

    def __init__(self, daemon, dice):
        self.daemon, self.dice, self.snapshots = daemon, dice, {}
        #: For each sandbox that keeps a history, its model after each step that was noted.
        self.steps = {}
        box = Sandbox.create(timeout=TIMEOUT)
        box.files.write("keeper.py", Path(page_keeper.__file__).read_text())
        box.start("python keeper.py", detach=True)
        out(box, "until [ -p ask ]; do sleep 0.1; done")
        self.models = {box: {area: [0] * PAGES for area in AREAS}}

    def check(self, box, order="nothing 0"):
        model = self.models[box]
        expected = [zlib.crc32(b"".join(map(content, model[area]))) for area in AREAS]
        found = map(int, out(box, f"echo {order} > ask; cat answer").split())
        assert list(found) == expected, AREAS

    def add(self, box, model):
        self.models[box] = copy.deepcopy(model)
        self.check(box)

    def write(self, box):
        model, first = self.models[box], self.dice.randrange(PAGES)
        pages = slice(first, min(PAGES, first + self.dice.choice([1, 3, 40, 300])))
        # With so few numbers, equal pages and a return to an old content are common.
        most = self.dice.choice([1, 4, 1 << 60])
        numbers = [self.dice.randrange(most) for _ in range(pages.start, pages.stop)]
        verb = self.dice.choice([*AREAS, "direct-write", "direct-read", "discard", "evict"])
        match verb:
            case "direct-read":
                model["memory"][pages] = model["disk"][pages]
            case "discard":
                model["memory"][pages] = [0] * len(numbers)
            case "evict":
                pass
            case _:
                model[verb.replace("direct-write", "disk")][pages] = numbers
        self.check(box, " ".join(map(str, [verb, first, *numbers])))
        self.note(box)

    def bulk(self, box):
        """Writes so much that the guest maps its next snapshot's pages."""
        out(box, f"head -c {self.dice.choice([6, 70])}M /dev/urandom > /dev/shm/bulk")

    def snapshot(self, box):
        self.snapshots[box.snapshot()] = copy.deepcopy(self.models[box])

    def checkpoint(self, box):
        """From now on, each check of this sandbox is followed by a checkpoint."""
        box.start_history()
        self.steps.setdefault(box, {})[box.history()[-1].number] = copy.deepcopy(self.models[box])

    def go_to_step(self, box):
        if not (kept := [it for it in box.history() if it.has_checkpoint]):
            return self.checkpoint(box)
        # A check changes no page, and each write is noted.
        noted, step = self.steps[box], self.dice.choice(kept).number
        model = noted[max((it for it in noted if it <= step), default=min(noted))]
        if self.dice.random() < 0.3:
            return self.add(*box.fork(step=step, history=False, timeout=TIMEOUT), model)
        box.roll_back(step)
        self.models[box] = copy.deepcopy(model)
        return self.note(box)

    def note(self, box):
        if box in self.steps:
            self.checkpoint(box)

    def roll_back(self, box):
        name = self.dice.choice(list(self.snapshots))
        box.roll_back(name)
        self.models[box] = copy.deepcopy(self.snapshots[name])
        self.note(box)

    def create(self, _):
        name = self.dice.choice(list(self.snapshots))
        self.add(Sandbox.create(name, timeout=TIMEOUT), self.snapshots[name])

    def fork(self, box):
        if self.dice.random() < 0.3:
            box.pause()
        for child in box.fork(self.dice.choice([1, 1, 3]), history=False, timeout=TIMEOUT):
            self.add(child, self.models[box])
        box.resume(timeout=TIMEOUT)

    def pause(self, box):
        box.pause()
        box.resume(timeout=TIMEOUT)

    def crash(self, box):
        """Kills the daemon during a call that, done or not, changes no page."""
        call = self.dice.choice([box.pause, box.snapshot])
        with ThreadPoolExecutor(1) as thread:
            cut = thread.submit(call)
            time.sleep(self.dice.random() ** 2 * 0.3)
            self.daemon.stop("KILL")
            self.daemon.start()
            with contextlib.suppress(SandboxdError):
                name = cut.result()
                if name:
                    self.snapshots[name] = copy.deepcopy(self.models[box])
        for each in self.models:
            each.resume(timeout=TIMEOUT)
            self.check(each)

    def trim(self):
        while len(self.models) > MOST_SANDBOXES:
            self.check(box := self.dice.choice(list(self.models)))
            box.kill()
            del self.models[box]
        while len(self.snapshots) > MOST_SNAPSHOTS:
            Template.remove(name := self.dice.choice(list(self.snapshots)))
            del self.snapshots[name]


def test_memory_and_files_equal_a_models_after_each_step(new_daemon):
    daemon, dice = new_daemon({"limits.history_mib": 400}), random.Random(SEED)
    world = World(daemon, dice)
    world.snapshot(*world.models)
    weights = {
        world.write: 42,
        world.snapshot: 14,
        world.roll_back: 8,
        world.go_to_step: 7,
        world.checkpoint: 1,
        world.bulk: 3,
        world.pause: 10,
        world.fork: 7,
        world.crash: 5,
        world.create: 4,
    }
    for number, step in enumerate(dice.choices([*weights], [*weights.values()], k=STEPS)):
        box = dice.choice(list(world.models))
        print(f"seed {SEED}, step {number}: {step.__name__} on {box.id}")
        step(box)
        world.check(box)
        world.trim()
    daemon.kill_all()
