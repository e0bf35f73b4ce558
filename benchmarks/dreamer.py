"""SheepRL's DreamerV3 on a dm_control task, from state, for so many CPU seconds. One JSON line.

The defaults make it small enough to take thousands of updates on a CPU in a few minutes.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time

import torch
from sac import Suite, score

PLAYED = {"steps": 0}


class TimeIsUp(BaseException):
    """No `Exception`, since SheepRL restarts an environment that raises one."""


class Timed(Suite):
    def __init__(self, name, repeat, seed, seconds):
        super().__init__(name, repeat, seed)
        self.seconds = seconds

    def step(self, action):
        if time.process_time() > self.seconds:
            raise TimeIsUp
        PLAYED["steps"] += self.repeat
        return super().step(action)


class Greedy:
    """SheepRL's player, as `score` takes an agent."""

    def __init__(self, player):
        self.player = player

    def reset(self):
        self.player.init_states()

    @torch.inference_mode()
    def predict(self, observation, deterministic):
        seen = {"state": torch.from_numpy(observation)[None, None]}
        return torch.cat(self.player.get_actions(seen, deterministic), -1).numpy().ravel(), None


def overrides(options, folder):
    width, world = options.width, "algo.world_model"
    task = f"name:'{options.task}',repeat:{options.repeat},seed:{options.seed}"
    return f"""
        exp=dreamer_v3 algo=dreamer_v3_XS env=gym ~env.wrapper seed={options.seed}
        +env.wrapper={{_target_:__main__.Timed,{task},seconds:{options.seconds}}}
        env.num_envs=1 env.sync_env=True env.capture_video=False fabric.accelerator=cpu
        metric.log_level=0 checkpoint.every=0 buffer.memmap=False log_root={folder}
        algo.cnn_keys.encoder=[] algo.cnn_keys.decoder=[]
        algo.mlp_keys.encoder=[state] algo.mlp_keys.decoder=[state]
        algo.learning_starts=500 algo.replay_ratio={options.ratio} algo.gamma=0.99
        algo.per_rank_sequence_length=16 algo.dense_units={width}
        {world}.recurrent_model.recurrent_state_size={width} {world}.discrete_size=8
        {world}.transition_model.hidden_size={width} {world}.stochastic_size=8
        {world}.representation_model.hidden_size={width} {world}.optimizer.lr={options.rate}
        algo.actor.optimizer.lr={options.rate / 2} algo.critic.optimizer.lr={options.rate / 2}
    """.split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=5)
    parser.add_argument("--repeat", type=int, default=4, help="action repeat")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--ratio", type=float, default=0.1, help="updates for each decision")
    options = parser.parse_args()

    from sheeprl.algos.dreamer_v3 import dreamer_v3
    from sheeprl.cli import run

    built, build = [], dreamer_v3.build_agent
    dreamer_v3.build_agent = lambda *arguments: built.append(build(*arguments)) or built[0]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.argv[1:] = overrides(options, folder)
        with contextlib.suppress(TimeIsUp), contextlib.redirect_stdout(sys.stderr):
            run()
    result = {"method": "dreamer", **vars(options), **PLAYED}
    result["cpu_seconds"] = round(time.process_time(), 1)
    agent, test = Greedy(built[0][-1]), Suite(options.task, options.repeat, options.seed)
    print(json.dumps(result | {"return": round(score(agent, test, options.episodes, agent.reset))}))


if __name__ == "__main__":
    main()
