from accel_opt.cli import main

main()
