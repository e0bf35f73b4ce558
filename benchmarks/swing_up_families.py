"""Every family learns the pendulum swing-up in the same loop, with the loop's default settings.

    python benchmarks/swing_up_families.py
    python benchmarks/swing_up_families.py lnn rssm --steps 4000

`ude` is told that gravity's torque goes with the sine of the angle, and not how strong it is. No
other family is told anything. Seconds are CPU seconds of learning; imports are paid beforehand.
"""

import argparse
import warnings

import physzoo as pz

FAMILIES = ["mlp", "node", "nss", "rssm", "ude", "hnn", "lnn", "phnn", "diffsim", "sindy"]
OPTIONS = {"ude": {"known": {"pole1_rate": "g*sin(pole1)"}, "constants": {"g": 1.0}}}
SOLVED = 750  # 95% of the best published return, 787


def run(family, steps, seed):
    options = OPTIONS.get(family, {})
    agent = pz.train(
        "pendulum", model=family, options=options, steps=steps, seed=seed, eval_episodes=1
    )
    seconds, first = 0.0, None
    for row in agent.history:
        seconds += row["learning_seconds"]
        if first is None and row["return"] >= SOLVED:
            first = f"{row['steps']} | {seconds:.1f}"
    print(
        f"| {family} | {seed} | {first or 'never | -'} | {row['return']:.0f} | {seconds:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    first = "sindy" if "sindy" in arguments.families else "lnn"
    pz.train("pendulum", model=first, steps=100, updates=1, eval_episodes=0)
    print(f"| family | seed | steps to {SOLVED} | seconds to it | last return | all seconds |")
    print("|---" * 6 + "|")
    for seed in arguments.seeds:
        for family in arguments.families:
            run(family, arguments.steps, seed)


if __name__ == "__main__":
    main()
