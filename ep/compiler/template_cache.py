"""Compiled kernel templates, kept between processes: compiling them takes as long as planning a small model."""

from jinja2.bccache import Bucket, BytecodeCache

from onnxruntime_ep_opencl.common.disk_cache import DiskCache


class TemplateCache(BytecodeCache):
    def __init__(self, entries: DiskCache) -> None:
        self._entries = entries

    def get_cache_key(self, name: str, filename: str | None = None) -> str:
        """Without the file's path, so that a cache can be moved to another installation."""
        return f"the template {name}"

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(self._entries.read(bucket.key + bucket.checksum) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._entries.write(bucket.key + bucket.checksum, bucket.bytecode_to_string())
