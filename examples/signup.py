"""Each sign-up gets an SMS and an e-mail. Set UNIMQ_URL, and UNIMQ_DEDUP_URL for dedup in Redis."""

import unimq


def send_sms(message: unimq.Message) -> None:
    if not (phone := message.json().get("phone")):
        raise unimq.Reject("no phone number")
    print(f"SMS to {phone}", flush=True)


def send_email(message: unimq.Message) -> None:
    # Any other exception is retried, and after the last attempt the message is a dead letter.
    if not (address := message.json().get("email")):
        raise unimq.Reject("no address")
    print(f"e-mail to {address}", flush=True)


def setup(mq: unimq.Client) -> None:
    signups = mq.topic("signups")
    signups.group("sms").consume(send_sms, retry=unimq.Retry(times=3, delay=5))
    signups.group("email").consume(send_email)


if __name__ == "__main__":
    with unimq.connect() as mq:
        setup(mq)
        mq.run()
