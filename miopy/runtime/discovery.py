"""Lists the OpenCL devices, best first, and describes them."""

import contextlib

import pyopencl as cl

from miopy.device import Device
from miopy.errors import BadParameterError
from miopy.runtime import environment

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver, or one for the CPU:\n"
    "  pip install intel-opencl-rt intel-cmplr-lib-rt    (x86-64; this is miopy's `cpu` extra)\n"
    "  apt install pocl-opencl-icd                       (or: conda install -c conda-forge pocl)\n"
    "miopy finds the first by itself, provided that it is imported before pyopencl lists its platforms."
)


def devices() -> list[cl.Device]:
    """GPUs first, the largest first among them. An index into this list is a valid MIOPY_DEVICE."""
    environment.note_opened()
    found: dict[int, cl.Device] = {}
    with contextlib.suppress(cl.Error):  # With no driver at all, the loader reports an error.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found |= {device.int_ptr: device for device in platform.get_devices()}

    def rank(device: cl.Device) -> tuple[bool, float]:
        described = describe(device)
        # Of the two CPU runtimes, Intel's was measured to be the faster (docs/performance.md).
        return described.is_cpu, described.driver_family == "PoCL" if described.is_cpu else -described.nominal_flops

    return sorted(found.values(), key=rank)


def matching(wanted: int | str | None) -> list[cl.Device]:
    """The devices that fit `cpu`, `gpu`, an index, or part of a device's or platform's name."""
    everything = devices()
    text = "" if wanted is None else str(wanted).strip().lower()
    described = [describe(device) for device in everything]
    if text in ("cpu", "gpu"):
        fits = [device.kind == text for device in described]
    elif text.isdecimal() and int(text) < max(len(everything), 100):  # A larger number is part of a name.
        fits = [index == int(text) for index in range(len(everything))]
    else:
        fits = [text in f"{device.name} {device.platform} {device.driver_family}".lower() for device in described]
    if everything and not any(fits):
        listing = "; ".join(f"{index}: {d.name} ({d.kind}, {d.platform})" for index, d in enumerate(described))
        raise BadParameterError(
            f"device (or MIOPY_DEVICE) is {wanted!r}; it takes cpu, gpu, an index or part of a name from: {listing}"
        )
    return [device for device, fit in zip(everything, fits, strict=True) if fit]


def describe(device: cl.Device) -> Device:
    is_cpu = bool(device.type & cl.device_type.CPU)
    sm = 0
    if "cl_nv_device_attribute_query" in device.extensions:
        sm = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return Device(
        name=device.name.strip(),
        platform=device.platform.name.strip(),
        driver=f"{device.driver_version} ({device.platform.version})".strip(),
        kind="cpu" if is_cpu else "gpu",
        compute_units=device.max_compute_units,
        clock_mhz=device.max_clock_frequency,
        vector_width=min(max(device.native_vector_width_float, 4), 16) if is_cpu else 1,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        max_buffer_bytes=device.max_mem_alloc_size,
        memory_bytes=device.global_mem_size,
        has_float64="cl_khr_fp64" in device.extensions,
        sm=sm,
    )
