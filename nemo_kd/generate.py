from nemo_kd.commands.generate import main

if __name__ == "__main__":
    raise SystemExit(main())
