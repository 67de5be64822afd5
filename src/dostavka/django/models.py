"""The mixin for models that record messages. The library's own tables have no models."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from django.db import models

from dostavka.contracts import Command, Event
from dostavka.declarations.declaration import Declaration
from dostavka.integrations.django import bulk, compat, hook
from dostavka.integrations.django.bulk import skipping_events

__all__ = ["RecordsEvents", "skipping_events"]


class RecordsEvents(models.Model):
    """An abstract model with no fields, whose instances can record events and commands.

        class Order(RecordsEvents):
            def pay(self) -> None:
                self.paid = True
                self.record(OrderPaid(order_id=self.id))

    Set `__service__` on the class when several services share the database alias.
    """

    __service__: ClassVar[Declaration | None] = None

    class Meta:
        abstract = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Around the class's own methods, which may record after super().save() has given them a primary key.
        for name in ("save", "delete"):
            method = getattr(cls, name)
            if getattr(method, "writes_messages", None) is not method:
                setattr(cls, name, hook.writing(method if name in vars(cls) else _inherited(cls, name), name))
        bulk.follow_deletes(cls)

    def record(self, message: Event | Command, *, headers: Mapping[str, str] | None = None) -> str:
        """Have the message written in the transaction that next saves or deletes this instance. Returns its id.

        It is sent if that transaction commits. If the instance is never saved, the message never exists.

        Args:
            message: An event or a command.
            headers: As for `Service.publish`.
        """
        return hook.record(self, message, headers)

    def refresh_from_db(self, using: Any = None, fields: Any = None, *more: Any, **options: Any) -> None:
        """As Django's. A whole refresh also drops the messages of saves that were rolled back."""
        super().refresh_from_db(using, fields, *more, **options)
        if fields is None:  # the changes that were rolled back are gone now
            hook.forget_undone(self)


def _inherited(cls: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(super(cls, self), name)(*arguments, **options)

    vars(method)["alters_data"] = True  # so that no template calls it
    return method


# Also below the class's own methods, which may pass another alias than the router's.
for _name in ("save_base", "delete"):
    setattr(RecordsEvents, _name, hook.writing(_inherited(RecordsEvents, _name), _name))

# Before post_save, whose receivers may publish what follows from these messages, or raise.
compat.call_after_row_is_saved(RecordsEvents, hook.write)
compat.call_before_bulk_write(RecordsEvents, bulk.check_write)
