"""Throwaway servers on loopback, run from the programs that scripts/setup has put under .tools/."""

from .azure import Azure
from .common import ROOT, TOOLS, free_port, wait_for
from .connect import Connect
from .delay import DelayProxy
from .flink import FlinkJob
from .glue import Glue
from .hive import Metastore
from .iceberg import RestCatalog, lake
from .kafka import Controller, Kafka
from .kinesis import Kinesis
from .kubernetes import Etcd, KubeApi
from .mongodb import Mongodb
from .mysql import Mysql
from .paimon import Paimon
from .postgres import Postgres
from .s3 import S3
from .search import Search, SearchError
from .seaweed_catalog import SeaweedCatalog

__all__ = [
    "ROOT",
    "S3",
    "TOOLS",
    "Azure",
    "Connect",
    "Controller",
    "DelayProxy",
    "Etcd",
    "FlinkJob",
    "Glue",
    "Kafka",
    "Kinesis",
    "KubeApi",
    "Metastore",
    "Mongodb",
    "Mysql",
    "Paimon",
    "Postgres",
    "RestCatalog",
    "Search",
    "SearchError",
    "SeaweedCatalog",
    "free_port",
    "lake",
    "wait_for",
]
