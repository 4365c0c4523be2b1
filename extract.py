from probing.cli.scripts import run_extract

if __name__ == "__main__":
    run_extract()
