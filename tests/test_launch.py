import shlex
import subprocess
import sys
from pathlib import Path

from absl import flags

from hrl_jax.cli import bench_credit
from hrl_jax.cli.flags import parse
from hrl_jax.model.shapes import SHAPES

SCRIPT = Path(__file__).parents[1] / "launch" / "gpu_bench.sh"


def test_the_gpu_script_passes_shellcheck():
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), SCRIPT], capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (0, b"")


def test_its_commands_parse_need_no_network_and_are_held_to_eight_minutes():
    printed = subprocess.run([SCRIPT, "--dry-run", "my $folder"], capture_output=True, text=True, check=True).stdout
    commands = [shlex.split(line) for line in printed.splitlines()]
    assert sum(int(command[2]) + 5 for command in commands) < 480
    for command, size in zip(commands, ("1B", "8B"), strict=True):
        bench_credit.define_flags(values := flags.FlagValues())
        parse(command[command.index("credit") + 1 :], values, config_required=False)
        assert values.model.removeprefix("random:") in [name for name in SHAPES if size in name]
        assert values.output == f"my $folder/{size}"
