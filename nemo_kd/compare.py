from nemo_kd.commands.compare import main

if __name__ == "__main__":
    raise SystemExit(main())
