"""`python -m nemo_kd.describe`."""

from nemo_kd.commands.describe import main

if __name__ == "__main__":
    raise SystemExit(main())
