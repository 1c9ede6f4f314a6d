"""A seeded campaign of faults under constant writes. `make faults` runs a long one.

The seed fixes the order of the faults and their pauses. Where in the work each one lands is up to the scheduler.
In a long campaign, S3 and Iceberg's catalog are as far away as a cloud's.
With upheavals, each fault comes just after a migration, a cascade, or the start or the end of a table's pause.
"""

import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from servers import S3, Controller, DelayProxy, Kafka, wait_for
from servers.mongodb import Mongodb
from support.kafka import QUICK_JVM
from support.kinds import heavy
from support.mongodb import MongodbWorkload, direct_url, own_database
from support.pipeline import in_order
from support.proxy import Proxy
from support.replica import new_replica
from support.search import new_indexes
from support.upheavals import FAMILY_TABLES, Upheavals
from support.workload import Workload, with_text_ids

END_TRANSACTION = (26).to_bytes(2, "big")
# How often each comes in a long campaign. Those that restart a server are slow.
WEIGHTS = {"kill": 8, "freeze": 4, "cut": 5, "stall": 3, "half_open": 3, "lose_reply": 4, "delay_reply": 3}
WEIGHTS |= {"cut_off_lake": 2}
WEIGHTS |= {"fill_disk": 2, "damage_checkpoint": 2, "restart_database": 1, "restart_broker": 1, "restart_s3": 1}
WEIGHTS |= {"restart_target": 1}
IS_LONG = "FAULTS" in os.environ
S3_DELAY = 0.03
CATALOG_DELAY = 0.1


class Campaign:
    def __init__(self, pipeline, dice, proxies, kafka, s3, lake, target):
        self.lake, self.target = lake, target
        self.pipeline, self.dice, self.proxies, self.kafka, self.s3 = pipeline, dice, proxies, kafka, s3
        self.run = pipeline.start()

    def kinds(self):
        has_commit = self.kafka or self.s3 or self.target
        can = {"lose_reply": has_commit, "delay_reply": has_commit, "restart_broker": self.kafka, "restart_s3": self.s3}
        can["fill_disk"] = not self.s3 and hasattr(resource, "prlimit")
        can["cut_off_lake"] = self.lake
        can["restart_target"] = self.target
        return [kind for kind in WEIGHTS if can.get(kind, True)]

    def pause(self, longest):
        """The moment is the point of this sleep."""
        time.sleep(self.dice.uniform(0, longest))

    def has_committed(self, since):
        return any((at or 0) > since for at in self.run.status()["last_commits"].values())

    def await_progress(self):
        now = time.time()
        self.run.until(lambda: self.has_committed(now), "a commit", 240)

    def assert_stops(self, run, *messages):
        assert run.wait() == 1 and any(message in run.log for message in messages), run.log
        assert "resume with: pipeline run" in run.log

    def kill(self):
        self.run.kill()
        self.run = self.pipeline.start()
        if self.dice.random() < 0.3:
            # Once more, during its recovery.
            self.pause(0.4)
            self.run.kill()
            self.run = self.pipeline.start()

    def freeze(self):
        frozen = self.run
        frozen.process.send_signal(signal.SIGSTOP)
        if self.s3:
            self.run = self.pipeline.start().until_logged("status page")
            if self.dice.random() < 0.5:
                # One that froze inside a commit to the SQLite catalog still has that file's lock.
                now = time.time()
                self.run.until(lambda: self.has_committed(now) or "database is locked" in self.run.log, "a commit", 240)
            self.pause(0.5)
        else:
            self.assert_stops(self.pipeline.start(), "another instance, process")
        frozen.process.send_signal(signal.SIGCONT)
        if self.s3:
            self.assert_stops(frozen, "has taken over the state")

    def cut(self):
        self.dice.choice(list(self.proxies.values())).forget()

    def cut_off_lake(self):
        proxy = self.dice.choice(self.lake)
        proxy.refuse()
        self.pause(3)
        proxy.accept()

    def stall(self):
        proxy = self.dice.choice(list(self.proxies.values()))
        proxy.flowing.clear()
        self.pause(8 if self.dice.random() < 0.15 else 2)
        proxy.flowing.set()

    def half_open(self):
        proxy, is_client_cut = self.dice.choice(list(self.proxies.values())), self.dice.random() < 0.6
        stale = list(proxy.sockets)
        proxy.cut_one_side(is_client_cut)
        # The proxy answers TCP's keepalives, which would end a client's wait on a real network.
        self.await_progress() if is_client_cut else self.pause(3)
        proxy.cut(stale)

    def at_commit(self, hook):
        name = self.dice.choice([name for name in self.proxies if name != "database"])
        proxy, seen = self.proxies[name], threading.Event()

        def is_commit(request):
            found = {
                "kafka": request[4:6] == END_TRANSACTION,
                "s3": b"PUT" in request[:3] and b".checkpoint" in request,
                "target": b"COMMIT" in request[:20] or request.startswith(b"POST /_bulk"),
            }[name]
            return found and not seen.is_set() and not seen.set()

        setattr(proxy, hook, is_commit)
        self.run.until(seen.is_set, "a commit to be sent", 240)
        return proxy

    def lose_reply(self):
        proxy = self.at_commit("mutes")
        self.pause(0.5)
        if self.dice.random() < 0.5:
            self.kill()
        proxy.forget()

    def delay_reply(self):
        proxy = self.at_commit("stalls")
        self.pause(8 if self.dice.random() < 0.15 else 2)
        proxy.flowing.set()

    def fill_disk(self):
        """No file can grow past a few bytes, so writes stop half way, as on a full disk."""
        resource.prlimit(self.run.process.pid, resource.RLIMIT_FSIZE, (self.dice.randrange(200), 200))
        self.assert_stops(self.run, "File too large", "disk I/O error")
        self.run = self.pipeline.start()

    def damage_checkpoint(self):
        self.await_progress()
        self.run.kill()
        if self.s3:
            name, read, write = (
                self.s3.names(f"state/{self.pipeline.name}/checkpoints")[-1],
                self.s3.read,
                self.s3.write,
            )
        else:
            name, read, write = (
                max(self.pipeline.state.glob("checkpoints/*.checkpoint")),
                Path.read_bytes,
                Path.write_bytes,
            )
        sound = read(name)
        place = self.dice.randrange(30, len(sound))
        write(name, sound[:place] + self.dice.choice([b"", bytes([sound[place] ^ 1]) + sound[place + 1 :]]))
        self.assert_stops(self.pipeline.start(), "it is damaged")
        write(name, sound)
        self.run = self.pipeline.start()

    def restart(self, server):
        server.stop()
        server.start()

    def restart_database(self):
        self.restart(self.pipeline.database.server)

    def restart_broker(self):
        """A broker that is fenced only after its return drops the ends of transactions, as the manual says."""
        fencings = self.kafka.controller.fencings()
        self.kafka.stop()
        wait_for(lambda: self.kafka.controller.fencings() > fencings, "the broker to be fenced")
        self.kafka.start()

    def restart_s3(self):
        self.restart(self.s3)

    def restart_target(self):
        self.restart(self.target.server)


def add_target(pipeline, kind, workload, proxies, cleanup):
    """Adds a SQL sink or a search sink, on a server of its own."""
    db = pipeline.database

    def own_server(_, make):
        return cleanup.enter_context(make())

    if kind == "opensearch":
        target = new_indexes(own_server, kind, db.namespace)
        proxies["target"] = Proxy(target.server.port)
        pipeline.sinks.append(target.block(proxies["target"].port) | {"tables": rf"{db.namespace}.[^k]\.*"})
        pipeline.sinks.append({"type": "blackhole", "tables": f"{db.namespace}.keyless"})
        return target
    target = new_replica(own_server, kind, db.namespace)
    proxies["target"] = Proxy(target.server.port)
    pipeline.sinks.append(target.block() | {"port": proxies["target"].port, "ssl.mode": "disable"})
    if isinstance(workload, Upheavals) and workload.is_mysql:
        target.execute(*FAMILY_TABLES)
    return target


def use_distant_lake(pipeline, rest, cleanup):
    """Returns the proxies in front of the catalog and the tables' bucket."""
    catalog = cleanup.enter_context(DelayProxy(rest.port, CATALOG_DELAY))
    bucket = cleanup.enter_context(DelayProxy(rest.s3.port, S3_DELAY))
    pipeline.use_rest_catalog(rest)
    pipeline.sinks[-1] |= {"catalog.properties.uri": catalog.uri, "catalog.properties.s3.endpoint": bucket.uri}
    return [catalog, bucket]


HEAVY = [
    heavy("postgres", "kafka+iceberg", "local", "upheavals"),
    heavy("mysql", "kafka+iceberg", "s3", "upheavals"),
    heavy("mysql", "postgres", "s3", "upheavals"),
    heavy("postgres", "kafka+mysql", "local", "upheavals"),
    heavy("postgres", "opensearch", "s3", "upheavals"),
    heavy("mongodb", "kafka+iceberg", "s3", "writes"),
]
LONG = [
    ("postgres", "kafka", "s3", "upheavals"),
    ("mysql", "iceberg", "s3", "upheavals"),
    ("postgres", "iceberg", "local", "upheavals"),
    ("mysql", "kafka", "local", "upheavals"),
]
SHORT = [("mysql", "kafka+iceberg", "s3", "writes")]


@pytest.mark.timeout(0 if IS_LONG else 600)
@pytest.mark.parametrize(("kind", "sinks", "state", "work"), HEAVY + (LONG if IS_LONG else SHORT))
def test_no_fault_loses_or_repeats_a_change(new_database, new_pipeline, cleanup, request, kind, sinks, state, work):
    seed, has_upheavals = f"{os.environ.get('SEED', 1)} {kind} {sinks} {state}", work == "upheavals"
    dice = random.Random(seed)
    if kind == "mongodb":
        db = own_database(cleanup.enter_context(Mongodb()), cleanup)
        workload = MongodbWorkload(db)
    else:
        db = new_database(kind, {})
        workload = Upheavals(db, random.Random(f"{seed} {work}")) if has_upheavals else Workload(db)
    proxies, blocks, kafka, s3 = {"database": Proxy(db.server.port)}, [], None, None
    workload.outlasts_restarts, workload.longest_pause = True, 0.1
    if "kafka" in sinks:
        proxies["kafka"] = Proxy()
        address = f"127.0.0.1:{proxies['kafka'].port}"
        settings = {
            "num.partitions": "3",
            "advertised.listeners": f"PLAINTEXT://{address}",
            "broker.heartbeat.interval.ms": "500",
        }
        kafka = Kafka(settings, QUICK_JVM, cleanup.enter_context(Controller(QUICK_JVM)))
        proxies["kafka"].target_port = kafka.port
        cleanup.enter_context(kafka)
        blocks.append(
            {"type": "kafka", "properties.bootstrap.servers": address, "properties.transaction.timeout.ms": 6000}
        )
    pipeline = new_pipeline(db, *blocks, *["iceberg"] * ("iceberg" in sinks), chunk=20)
    pipeline.settings["http.listen"] = 0
    if kind == "mongodb":
        pipeline.source["uri"] = direct_url(proxies["database"].port)
    else:
        pipeline.source["port"] = proxies["database"].port
    target = None
    for kind in {"postgres", "mysql", "opensearch"} & set(sinks.split("+")):
        target = add_target(pipeline, kind, workload, proxies, cleanup)
    lake = []
    if IS_LONG and "iceberg" in sinks:
        lake = use_distant_lake(pipeline, request.getfixturevalue("rest"), cleanup)
    if state == "s3":
        s3 = cleanup.enter_context(S3())
        proxies["s3"] = Proxy(cleanup.enter_context(DelayProxy(s3.port, S3_DELAY)).port if IS_LONG else s3.port)
        pipeline.keep_state_on(s3)
        pipeline.settings["state.s3.endpoint"] = f"http://127.0.0.1:{proxies['s3'].port}"
    for proxy in proxies.values():
        cleanup.enter_context(proxy)
    if has_upheavals:
        workload.configure(pipeline)

    with workload.running():
        campaign = Campaign(pipeline, dice, proxies, kafka, s3, lake, target)
        faults = dice.sample(campaign.kinds(), len(campaign.kinds()))
        wanted = max(int(os.environ.get("FAULTS", 0)), 2 * len(workload.kinds) if has_upheavals else 0)
        faults += dice.choices(faults, [WEIGHTS[fault] for fault in faults], k=wanted - len(faults))
        for fault in faults:
            campaign.await_progress()
            if has_upheavals:
                workload.upheave()
            campaign.pause(0.3)
            getattr(campaign, fault)()
        campaign.await_progress()
        if has_upheavals and workload.has_bad_row:
            workload.resume_table()
    campaign.run.stop()
    pipeline.catch_up()
    workload.assert_delivered(pipeline, kafka)
    for table in workload.tables() if target else []:
        if table != "keyless" or "opensearch" not in sinks:
            assert in_order(map(with_text_ids, target.rows(table))) == in_order(map(with_text_ids, db.rows(table))), (
                table
            )
    assert pipeline.report("verify")["different"] == 0
    print(f"campaign: {len(faults)} faults, {workload.commits} transactions: {dict(Counter(faults))}")
    if has_upheavals:
        print(f"upheavals: {dict(Counter(workload.done))}")
