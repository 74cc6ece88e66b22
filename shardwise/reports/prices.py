"""What a sample costs, given what each device costs for an hour."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import PositiveFloat

from shardwise.common.errors import InputError, some, suggest
from shardwise.common.schema import Record
from shardwise.core.plan import Plan
from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators.uncertainty import margin
from shardwise.reports.text import significant

#: One price for every device, or one for each device's name.
PriceList = float | Mapping[str, float]

HEADER = "cost/billion samples"


class _Price(Record):
    price: PositiveFloat


@dataclass(frozen=True)
class Prices:
    """Hourly prices by the device's name, in any one currency. A CPU's is that of a whole host."""

    per_hour: Mapping[str, float]

    @staticmethod
    def of(price: PriceList | None, devices: Iterable[Device]) -> "Prices":
        """Check a user's prices against the devices that a report covers.

        Raises:
            InputError: A price is not a number above 0, or names none of the devices.
        """
        names = list(dict.fromkeys(device.name for device in devices))
        if price is None:
            return Prices({})
        given = price if isinstance(price, Mapping) else dict.fromkeys(names, price)
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"price: no device here is named {unknown[0]!r}. {suggest(str(unknown[0]), names)}"
            )
        return Prices({name: _Price.parse({"price": each}).price for name, each in given.items()})

    def __bool__(self) -> bool:
        return bool(self.per_hour)

    def per_sample(self, plan: Plan | None) -> float | None:
        """Return the cost of one sample, or None if there is no plan or a device has no price."""
        if not (plan and plan.samples_per_s):
            return None
        cluster = plan.cluster
        if any(group.device.name not in self.per_hour for group in cluster.groups):
            return None
        hourly = sum(self.per_hour[group.device.name] * group.count for group in cluster.groups)
        sharing = cluster.ranks_per_host if cluster.kind is DeviceKind.CPU else 1
        return hourly / sharing / 3600 / plan.samples_per_s

    def headers(self) -> list[str]:
        """Return the header of the cost column, which a table has only if prices were given."""
        return [HEADER] if self else []

    def cells(self, plan: Plan) -> list[str]:
        """Return a plan's cell under `headers`."""
        cost = self.per_sample(plan)
        return [self.describe(cost) if cost else "no price"] if self else []

    @staticmethod
    def describe(cost_per_sample: float) -> str:
        """Return the cost of a billion samples, to two digits."""
        return significant(1e9 * cost_per_sample)

    def facts(self, plans: Mapping[str, Plan]) -> list[tuple[str, str]]:
        """Return a report's lines on the prices, and on the cheapest of `plans` by their labels."""
        if not self:
            return []
        listed = ", ".join(f"{name} {price:g}" for name, price in self.per_hour.items())
        facts = [("Price", f"for an hour of each device: {listed}")]
        costs = {label: cost for label, plan in plans.items() if (cost := self.per_sample(plan))}
        if len(costs) > 1:
            best, *others = sorted(costs, key=costs.__getitem__)
            text = f"{best}, at an estimated {self.describe(costs[best])} for a billion samples"
            ties = [
                other
                for other in others
                if costs[other] <= costs[best] * (1 + margin(plans[best], plans[other]))
            ]
            facts.append(("Cheapest", text + (f"; it ties with {some(ties, 3)}" if ties else "")))
        return facts
