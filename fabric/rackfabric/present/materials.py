"""Tables of a cluster's bill of materials, and of the prices behind it."""

from functools import partial

from rackfabric.base.units import format_power, format_time
from rackfabric.cost.materials import Bill, Item
from rackfabric.cost.prices import Powered, Priced, Prices, Rated, format_money
from rackfabric.present.answer import Table


def bill_table(bill: Bill, title: str = "Bill of materials") -> Table:
    money = partial(format_money, currency=bill.currency)

    def line(item: Item) -> list[str]:
        spare = "" if item.spare_ports is None else f"{item.spare_ports:,}"
        power = format_power(item.power_w) if item.power_w else ""
        each = money(item.unit_price)
        if item.scaled:
            each += " (scaled)"
        return [item.part, f"{item.count:,}", spare, each, money(item.cost), power]

    def total(name: str, cost: float, power_w: float) -> list[str]:
        return [name, "", "", "", money(cost), format_power(power_w)]

    *network, racks = bill.items
    rows = [
        *map(line, network),
        total("the scale-out network", bill.cost, bill.power_w),
        line(racks),
        total("the whole cluster", bill.total_cost, bill.total_power_w),
    ]
    columns = ["part", "count", "spare ports", "each", "cost", "power"]
    if bill.illustrative:
        title += " (illustrative prices and watts)"
    return Table(title, columns, rows)


def prices_table(prices: Prices) -> Table:
    def speed(entry: Rated) -> str:
        return f"{entry.rate * 8 / 1e9:g}G"

    entries: dict[str, Priced | None] = {
        "GPU, with its share of a rack": prices.gpu,
        **{f"GPU of {name}": entry for name, entry in prices.systems.items()},
        **{f"switch, {entry.ports} x {speed(entry)}": entry for entry in prices.switch},
        **{f"NIC, {speed(entry)}": entry for entry in prices.nic},
        **{
            f"optic, {speed(entry)} {entry.name}".strip()
            + (f", to {entry.reach:g} m" if entry.reach else ""): entry
            for entry in prices.optic
        },
        f"fibre, and {prices.money(prices.fibre.per_metre)} a metre": prices.fibre,
        "copper cable": prices.copper,
        "active copper cable": prices.active_copper,
    }
    rows = [
        [
            name,
            prices.money(entry.price),
            " to ".join(map(prices.money, entry.range or ())),
            format_power(entry.power) if isinstance(entry, Powered) else "",
            entry.source,
        ]
        for name, entry in entries.items()
        if entry
    ]
    own = prices.ownership
    running = f"a life of {format_time(own.life)}, and a PUE of {own.pue:g}"
    rows.append(["a kWh of electricity", prices.money(own.electricity_per_kwh), "", "", running])
    title = "Prices and watts, all illustrative" if prices.illustrative else "Prices and watts"
    return Table(title, ["part", "price", "range", "power", "source"], rows)


def price_notes(illustrative: bool) -> list[str]:
    advice = "Prices and watts are illustrative. `rackfabric init prices` writes a file for your own quotes."
    return [advice] if illustrative else []
