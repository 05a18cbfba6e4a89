from verdictmri.cli.main import main

main(prog_name="verdictmri")
