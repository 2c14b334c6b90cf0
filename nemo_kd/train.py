"""`python -m nemo_kd.train`."""

from nemo_kd.commands.train import main

if __name__ == "__main__":
    raise SystemExit(main())
