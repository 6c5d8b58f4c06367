"""Which addresses an image URL may lead to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")

_ALSO_INTERNAL = (
    ip_network("192.0.0.0/24"),  # Protocol assignments; older Pythons call most of it global.
    ip_network("168.63.129.16/32"),  # Azure's link from a machine to its host.
)


def is_public(address: str) -> bool:
    """False for loopback, private, link-local, shared, reserved and multicast addresses."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        carried = _carried_ipv4(parsed)
        if carried is None:
            return parsed in _GLOBAL_UNICAST and parsed.is_global
        parsed = carried
    is_internal = any(parsed in network for network in _ALSO_INTERNAL)
    return parsed.is_global and not parsed.is_multicast and not is_internal


def _carried_ipv4(address: IPv6Address) -> IPv4Address | None:
    """Where packets to this address end up, if that is an IPv4 host."""
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour
