from nemo_kd.commands.launch import main

if __name__ == "__main__":
    raise SystemExit(main())
