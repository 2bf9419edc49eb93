"""A web application that publishes from every worker. Each forked worker connects by itself.

gunicorn --workers 4 --preload flask_app:app
"""

import os

from flask import Flask, request

import unimq

app = Flask(__name__)
jobs = unimq.connect().queue("jobs")


@app.post("/jobs")
def add_job() -> tuple[str, int]:
    return jobs.publish(request.get_json(), headers={"worker": os.getpid()}), 202
