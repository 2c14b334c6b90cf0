from nemo_kd.commands.selftest import main

if __name__ == "__main__":
    raise SystemExit(main())
