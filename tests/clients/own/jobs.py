"""A small Celery application. JOBS_NAME keeps runs apart; JOBS_QUEUE_TYPE is classic or quorum."""

import os
import signal
import time

from celery import Celery
from kombu import Exchange, Queue


def make_app(name, queue_type):
    app = Celery(name, broker=os.environ["BROKER_URL"] + "//", backend="rpc://", set_as_current=False)
    arguments = {"x-queue-type": "quorum"} if queue_type == "quorum" else {"x-max-priority": 9}
    app.conf.update(
        task_queues=[Queue(name, Exchange(name, type="topic"), name, queue_arguments=arguments)],
        task_default_queue=name,
        control_exchange=name,
        event_exchange=f"{name}.events",
        broker_transport_options={"confirm_publish": True},
        broker_connection_max_retries=1,
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        worker_prefetch_multiplier=1,
    )

    @app.task(name="add", shared=False)
    def add(a, b):
        return a + b

    @app.task(name="clock", shared=False)
    def clock():
        return time.time()

    @app.task(name="fail", shared=False)
    def fail():
        raise ValueError("as asked")

    @app.task(name="third_time_lucky", bind=True, shared=False)
    def third_time_lucky(task):
        if task.request.retries < 2:
            raise task.retry(countdown=1)
        return task.request.retries

    @app.task(name="die_once", bind=True, shared=False)
    def die_once(task):
        if not task.request.delivery_info["redelivered"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return "redelivered"

    return app


if __name__ == "__main__":
    make_app(os.environ["JOBS_NAME"], os.environ["JOBS_QUEUE_TYPE"]).worker_main(
        ["worker", "--concurrency=1", "--task-events", "--hostname=worker@test", "--loglevel=INFO"]
    )
