"""The console script. Every tuning process imports this module again, so it imports nothing itself."""


def main() -> None:
    from tiletune.cli.app import run

    run()
