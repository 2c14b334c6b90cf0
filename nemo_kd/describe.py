from nemo_kd.commands.describe import main

if __name__ == "__main__":
    raise SystemExit(main())
