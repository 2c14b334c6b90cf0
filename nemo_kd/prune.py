from nemo_kd.commands.prune import main

if __name__ == "__main__":
    raise SystemExit(main())
