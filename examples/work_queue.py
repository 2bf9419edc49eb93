"""A work queue: each job goes to one worker, and waits if there is none yet."""

from queue import SimpleQueue

import unimq

done: SimpleQueue[str] = SimpleQueue()


def resize(message: unimq.Message) -> None:
    done.put(message.text)


with unimq.connect() as mq:
    jobs = mq.queue("example.resize")
    jobs.publish_many(f"photo-{number}.jpg" for number in range(4))

    # With prefetch=1 a worker holds one job at a time, so a faster one takes more.
    for _ in range(2):
        jobs.consume(resize, prefetch=1)

    for photo in sorted(done.get(timeout=30) for _ in range(4)):
        print("resized", photo)
