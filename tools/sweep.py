"""Run a grid of scripts, configs, seeds and settings, on this machine or on Slurm.

    python tools/sweep.py grids/cure_table1.yaml --dry_run
    python tools/sweep.py grids/cure_table1.yaml --workers 4 --max_timesteps 1e5
    python tools/sweep.py grids/cure_table1.yaml --slurm partition=gpu gres=gpu:1 mem=8G time=240

The same command skips the runs that have finished, and resumes the others. Flags that are not
listed here go to every run, and win over the grid.
"""

import shlex
import shutil
import signal
import sys

from support.common import blame, new_parser, positive, run_command
from support.shipped import find
from support.sweeps import workers
from support.sweeps.grid import check_environments, read_jobs, unfinished


def main(argv: list[str] | None = None) -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("grid", help="a YAML file, or the name of one in grids/; it comes first")
    add("--dry_run", action="store_true", help="list the commands of the unfinished runs")
    add("--workers", type=positive, help="runs at once (default: one a GPU, or else one a core)")
    add("--runs_per_gpu", type=positive, default=1, help="workers that share a GPU (default: 1)")
    add(
        "--slurm",
        nargs="*",
        metavar="KEY=VALUE",
        help="submit a job array, with these sbatch options",
    )
    add("--container", default="", help="words to put before `python`: 'apptainer exec --nv x.sif'")
    args, overrides = parser.parse_known_args(argv)
    if args.slurm is not None and (args.workers or args.runs_per_gpu > 1):
        parser.error(
            "--workers and --runs_per_gpu are for this machine; with --slurm, use "
            "array_parallelism=N"
        )

    with blame(f"grid {args.grid}"):
        python = (
            [*shlex.split(args.container), "python"] if args.container.strip() else [sys.executable]
        )
        grid = find("grid", args.grid)
        jobs = read_jobs(grid, overrides, python)
    if not args.container.strip():  # which may have environments that this machine lacks
        check_environments(jobs)
    todo = unfinished(jobs)
    print(f"Runs finished: {len(jobs) - len(todo)} of {len(jobs)}.", file=sys.stderr)
    if args.dry_run or not todo:
        sys.stdout.writelines(f"{shlex.join(job.command)}\n" for job in todo)
        return 0

    if args.slurm is None:
        on_cpu = all(job.config.device == "cpu" for job in todo)
        environments = workers.worker_environments(args.workers, args.runs_per_gpu, on_cpu)
        if not shutil.which(python[0]):
            sys.exit(f"error: --container: there is no program {python[0]}")
    else:
        with blame("--slurm", extra="slurm"):
            from support.sweeps import slurm

            settings = slurm.parameters(args.slurm, grid.stem)
        if not shutil.which("sbatch"):
            sys.exit("error: --slurm: there is no sbatch on this machine")

    with blame("the sweep stopped"):
        for job in todo:
            job.log.parent.mkdir(parents=True, exist_ok=True)
        print(f"Logs: {todo[0].log.parent}", file=sys.stderr)
        tally = workers.Tally(len(jobs), len(jobs) - len(todo))
        with tally.bar:
            if args.slurm is None:
                workers.run(todo, environments, tally)
            else:
                slurm.submit(todo, settings, tally)
                slurm.follow(todo, tally)
    return tally.summarize()


if __name__ == "__main__":
    if "--dry_run" in sys.argv:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    run_command(main)
