"""The Vulkan 1.2 binding. It needs only the loader that comes with a graphics driver."""

from gingham.devices.vulkan.cards import list_devices
from gingham.devices.vulkan.driver import Vulkan

__all__ = ["Vulkan", "list_devices"]
