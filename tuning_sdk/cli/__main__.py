from tuning_sdk.cli import main

main(prog_name="tuning-sdk")
