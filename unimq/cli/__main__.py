from unimq.cli import app

app(prog_name="unimq")
