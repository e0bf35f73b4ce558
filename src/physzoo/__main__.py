import gc

from physzoo import cli


def main() -> int:
    """The command as a process of its own, which may therefore tune the garbage collector.

    torch's imports leave many objects that never die. By default the collector goes over them again
    and again, and once more at exit.
    """
    gc.set_threshold(20_000)
    status = cli.main()
    gc.freeze()
    return status


if __name__ == "__main__":
    raise SystemExit(main())
