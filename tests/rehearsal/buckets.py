"""Cloud Storage, from gcp-storage-emulator, made to serve many clients at once and to refuse on request."""

import functools
import logging
import threading
import time

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from tests.rehearsal.server import Listener

logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # it reports each missing file as an error


class Buckets:
    def __init__(self):
        self.requests = []  # (method, path)
        self.forbidden = False
        self.latency_seconds = 0
        self._storage, lock, owner = Storage(use_memory_fs=True), threading.Lock(), self

        class Handler(RequestHandler):
            def parse_request(self):
                if not super().parse_request():
                    return False
                owner.requests.append((self.command, self.path))
                time.sleep(owner.latency_seconds)
                if owner.forbidden:
                    self.send_error(403)
                    return False
                serve = getattr(self, f"do_{self.command}")

                def alone():
                    with lock:
                        serve()

                setattr(self, f"do_{self.command}", alone)
                return True

        self._listener = Listener(functools.partial(Handler, self._storage))
        self.url = self._listener.url

    def create(self, name, location):
        kind = "region" if "-" in location else "multi-region"
        create_bucket(name, self._storage).update(location=location.upper(), locationType=kind)

    @property
    def writes(self):
        return [path for method, path in self.requests if method != "GET"]

    def contents(self, bucket):
        """Return every object's bytes by name."""
        return {name: self._storage.get_file(bucket, name) for name in list(self._storage.objects.get(bucket, ()))}

    def close(self):
        self._listener.close()
