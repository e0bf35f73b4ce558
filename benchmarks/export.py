"""The cost of an exported agent: in C, ONNX Runtime and CasADi here, and on a Cortex-M7.

python benchmarks/export.py [SOURCE]

The last part needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.exports.export import routines_of
from physzoo.exports.writers import casadi, onnx
from physzoo.rl.episodes import run_episode

FIRMWARE = Path(__file__).resolve().with_name("firmware")
M7 = "-mcpu=cortex-m7 -mthumb -mfloat-abi=hard -mfpu=fpv5-d16 -O2"
INSTRUCTIONS_PER_TICK = 40  # the emulator takes 1 ns for each, and its SysTick runs at 25 MHz
CALLS = 40
TIMER = r"""
#include <stdio.h>
#include <time.h>
#include "model.h"
static const double seen[][PHYSZOO_OBSERVATION] = {
#include "observations.inc"
};
enum { CALLS = sizeof seen / sizeof *seen, ROUNDS = 1000 };
#define TIMED(call) start = clock(); \
    for (int round = 0; round < ROUNDS; ++round) \
        for (int k = 0; k < CALLS; ++k) { memory[0] *= k > 0; call; } \
    printf("%f\n", 1e6 * (clock() - start) / CLOCKS_PER_SEC / ROUNDS / CALLS);
int main(void)
{
    static double memory[PHYSZOO_MEMORY], u[PHYSZOO_INPUTS], x[PHYSZOO_CHANNELS];
    clock_t start;
    TIMED(physzoo_act(memory, seen[k], u, memory))
    TIMED(physzoo_step(seen[k], u, PHYSZOO_DT, x))
}
"""


def shell(command, folder):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr


def microseconds(act, observations):
    act(observations[0])
    start = time.process_time()
    for observation in np.tile(observations, (5, 1)):
        act(observation)
    return 1e6 * (time.process_time() - start) / (5 * len(observations))


def on_cortex_m7(folder, expected):
    shutil.copytree(FIRMWARE, folder, dirs_exist_ok=True)
    link = "-nostartfiles --specs=nano.specs -T board.ld -lm"
    link += " -ffunction-sections -fdata-sections -Wl,--gc-sections"
    shell(f"arm-none-eabi-gcc -std=c99 {M7} main.c model.c {link} -o agent.elf", folder)
    text, data, zeroed = map(int, shell("arm-none-eabi-size agent.elf", folder).split()[6:9])
    board = "-M mps2-an500 -display none -monitor none -serial none -semihosting -icount shift=0"
    lines = shell(f"qemu-system-arm {board} -nic none -kernel agent.elf", folder).splitlines()
    ticks, stack, *bits = (int(line, 16) for line in lines if len(line) == 16)
    error = np.abs(np.array(bits, np.uint64).view(float) - expected.ravel()).max()
    print(
        f"Cortex-M7: {(text + data) / 1000:.1f} kB of flash, {data + zeroed} B of static RAM and "
        f"{stack} B of stack; {ticks * INSTRUCTIONS_PER_TICK / CALLS:.0f} instructions a call; "
        f"actions within {error:.1e} of Python's"
    )


def main(source="cartpole-lnn"):
    agent = pz.load_agent(source)
    agent.settings = replace(agent.settings, phyfilter=True)
    episode = run_episode(Plant(agent.env), agent, 0, CALLS * agent.action_repeat)
    observations = episode.observations[:: agent.action_repeat][:CALLS]
    agent.reset()
    expected = np.array([agent.act(observation) for observation in observations])
    print(f"{source} with PhyFilter; CPU microseconds for one action")
    print(f"Python: {microseconds(agent.act, observations):.0f}")
    with TemporaryDirectory() as scratch, torch.no_grad():
        folder, routines = Path(scratch), routines_of(agent)
        for name, writer in (("onnx", onnx), ("casadi", casadi)):
            error = pz.export(agent, folder, name).error
            call = writer.opened(folder, routines, "physzoo")
            memory = np.zeros(len(routines.control["act"].inputs["memory"]))
            cost = microseconds(lambda row: call("act", memory, row), observations)  # noqa: B023
            print(f"{name}, called from Python: {cost:.0f}; within {error:.1e}")
        start = time.process_time()
        error = pz.export(agent, folder, "c").error
        print(f"Writing the C takes {time.process_time() - start:.1f} s, beside its compiler")
        rows = (f"{{{', '.join(map(repr, row))}}},\n" for row in observations.tolist())
        (folder / "observations.inc").write_text("".join(rows))
        (folder / "timer.c").write_text(TIMER)
        shell("cc -std=c99 -O2 timer.c model.c -lm -o timer", folder)
        act, step = map(float, shell("./timer", folder).split())
        print(f"C at -O2: {act:.1f}; the model's step alone: {step:.2f}; within {error:.1e}")
        if all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm"))):
            on_cortex_m7(folder, expected)
        else:
            print("Cortex-M7: skipped, as its compiler or emulator is missing")


if __name__ == "__main__":
    main(*sys.argv[1:])
