"""Throwaway servers on loopback, run from the programs that scripts/setup has put under .tools/."""

from .azure import Azure
from .common import ROOT, TOOLS, free_port, wait_for
from .connect import Connect
from .flink import FlinkJob
from .iceberg import RestCatalog, lake
from .kafka import Controller, Kafka
from .kubernetes import Etcd, KubeApi
from .mysql import Mysql
from .postgres import Postgres
from .s3 import S3

__all__ = [
    "ROOT",
    "S3",
    "TOOLS",
    "Azure",
    "Connect",
    "Controller",
    "Etcd",
    "FlinkJob",
    "Kafka",
    "KubeApi",
    "Mysql",
    "Postgres",
    "RestCatalog",
    "free_port",
    "lake",
    "wait_for",
]
