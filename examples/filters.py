"""Routing by headers: equal values with `headers`, or an SQL condition with `where`."""

from queue import SimpleQueue

import unimq

seen: SimpleQueue[str] = SimpleQueue()

with unimq.connect() as mq:
    students = mq.topic("example.students")
    europe = students.group("europe", headers={"region": "eu"})
    honours = students.group("honours", where="age >= 18 AND grade > 95")
    europe.consume(lambda message: seen.put(f"europe got {message.text}"))
    honours.consume(lambda message: seen.put(f"honours got {message.text}"))

    students.publish("Ann", headers={"region": "us", "grade": 99})  # with no age, the condition is unknown
    students.publish("Ben", headers={"region": "eu", "age": 17, "grade": 99})
    students.publish("Cai", headers={"region": "cn", "age": 20, "grade": 96.5})

    for line in sorted(seen.get(timeout=30) for _ in range(2)):
        print(line)
