from jaxinfer.cli.main import main

main(prog_name="jaxinfer")
