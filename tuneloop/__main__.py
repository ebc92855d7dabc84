from tuneloop.cli import main

main(prog_name="tuneloop")
