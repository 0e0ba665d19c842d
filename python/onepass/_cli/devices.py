"""The devices that can run attention, by the names that the commands print."""

from onepass._native import BackendInfo, DeviceInfo, backends


def label(backend: BackendInfo, device: DeviceInfo) -> str:
    return backend.name if backend.name == "cpu" else f"{backend.name}:{device.index}"


def usable_devices(backend_name: str | None = None) -> dict[str, DeviceInfo]:
    """Raises, with the reason, if a back end is named and cannot run."""
    chosen = [backend for backend in backends() if backend_name in (None, backend.name)]
    if not chosen:
        known = ", ".join(backend.name for backend in backends())
        raise ValueError(f"there is no back end '{backend_name}': choose from {known}")
    if backend_name is not None and chosen[0].unavailable:
        raise RuntimeError(f"{backend_name} is unavailable: {chosen[0].unavailable}")
    return {
        label(backend, device): device
        for backend in chosen
        if not backend.unavailable
        for device in backend.devices
        if not device.unavailable
    }
