from nemo_kd.commands.convert import main

if __name__ == "__main__":
    raise SystemExit(main())
