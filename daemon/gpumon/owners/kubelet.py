"""Asks the kubelet's pod-resources service which container was given which GPU."""

import logging
import os
import time
from functools import cache
from typing import Any

from gpumon import clock
from gpumon.model import Allocation
from gpumon.owners.grants import Grants

DEFAULT_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
TIMEOUT_SECONDS = 5.0
TRUSTED_SECONDS = 60.0  # pods outlive a restart of the kubelet, so its last answer stands this long
LARGEST_REPLY_BYTES = 64 * 2**20

# The fields that we read of k8s.io/kubelet/pkg/apis/podresources/v1: (number, name, type); [] repeats.
_MESSAGES = {
    "Claim": (),
    "Devices": ((1, "resource_name", "string"), (2, "device_ids", "[]string")),
    "Container": ((1, "name", "string"), (2, "devices", "[]Devices"), (5, "claims", "[]Claim")),
    "Pod": ((1, "name", "string"), (2, "namespace", "string"), (3, "containers", "[]Container")),
    "Reply": ((1, "pods", "[]Pod"),),
}

log = logging.getLogger(__name__)


class Kubelet:
    def __init__(self, socket: str) -> None:
        self._socket = os.path.abspath(socket)
        self._trouble: str | None = None
        self._last = (Grants("kubelet"), 0.0)

    def grants(self) -> Grants:
        """Blocks for up to TIMEOUT_SECONDS."""
        try:
            os.stat(self._socket)
            self._last = (self._list(), time.monotonic())
            self._report(None)
        except ImportError:
            self._report("it takes gpumon's `kubernetes` extra, which is not installed")
        except FileNotFoundError:
            if self._last[0].uptime_seconds:
                self._report("it is gone")
        except OSError as error:
            self._report(error.strerror or str(error))
        grants, answered = self._last
        return grants if time.monotonic() - answered < TRUSTED_SECONDS else Grants("kubelet")

    def _list(self) -> Grants:
        import grpc

        options = {
            "grpc.max_receive_message_length": LARGEST_REPLY_BYTES,
            "grpc.default_authority": "localhost",  # Go's server refuses a path there
            "grpc.use_local_subchannel_pool": 1,  # a shared one would back off for minutes after a restart
        }
        parse, asked = _reply_type().FromString, clock.uptime()
        try:
            with grpc.insecure_channel(f"unix:{self._socket}", list(options.items())) as channel:
                call = channel.unary_unary("/v1.PodResourcesLister/List", response_deserializer=parse)
                return _grants(call(b"", timeout=TIMEOUT_SECONDS), asked)
        except grpc.RpcError as error:
            raise ConnectionError(error.code().name.lower().replace("_", " ")) from None

    def _report(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            log.warning("can't read pod allocations from %s: %s", self._socket, trouble)
        elif self._trouble and not trouble:
            log.info("the kubelet answers again")
        self._trouble = trouble


def _grants(reply: Any, asked: float) -> Grants:
    devices: list[tuple[str, Allocation]] = []
    unclear = []
    for pod in reply.pods:
        for container in pod.containers:
            allocation = Allocation(container=container.name, pod=pod.name, namespace=pod.namespace)
            for resource in container.devices:
                if resource.resource_name.startswith("nvidia.com/"):  # sharing may rename `gpu`
                    devices += [(device, allocation) for device in resource.device_ids]
            if container.claims:  # dynamic resource allocation
                unclear.append(allocation)
    return Grants("kubelet", asked, tuple(devices), tuple(unclear))


@cache
def _reply_type() -> Any:
    """Built at run time, because generated code is tied to a version of protobuf."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="podresources.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in fields:
            label = field.LABEL_REPEATED if kind.startswith("[]") else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label, type=field.TYPE_STRING)
            if not kind.endswith("string"):
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind.removeprefix('[]')}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))
