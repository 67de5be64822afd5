"""The worker: runs one message, or one batch, in a transaction of its own.

`Worker._attempt` and `Worker._handle` are the heart of the library. Their commit makes the handler's effect,
the messages that it publishes and the receipt true together.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dostavka.contracts import Refusal
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Handler
from dostavka.errors import ConnectionLost, DatabaseError, Reject, RetryAfter, Superseded
from dostavka.handling.beginning import Beginning
from dostavka.handling.connections import ConnectionPool
from dostavka.handling.context import HandlerContext, Refused
from dostavka.handling.decoding import Decoder, Unreadable
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.failures import Failures
from dostavka.handling.flusher import Flusher
from dostavka.handling.limits.gate import Gate, Throttled
from dostavka.handling.middleware import needs_outcome, run_within
from dostavka.handling.policy import Outcome
from dostavka.handling.scheduler import Job
from dostavka.handling.shared_receipts import Finished, SharedReceipts
from dostavka.handling.step_store import StepStore
from dostavka.handling.transaction import ENDED, HandlerTransaction, log_hook_error, run_on_pool
from dostavka.publishing.drafts import current_cause, current_headers, current_service
from dostavka.store import dropped, inbox, revisions
from dostavka.store.records import REFUSED_BY_HANDLER, Delivery, Receipt, Suspicion
from dostavka.waiting.chains import ChainReporter

NewTransaction = Callable[[ConnectionPool, float], HandlerTransaction]

_PROMPTLY = 0.005


class Worker:
    """Runs one subscription's jobs, on any number of threads or tasks at once."""

    def __init__(
        self,
        service: Declaration,
        dispatcher: Dispatcher,
        pool: ConnectionPool,
        new_transaction: NewTransaction,
        flusher: Flusher | None,
        step_store: StepStore,
        chain_reporter: ChainReporter,
    ) -> None:
        self.dispatcher = dispatcher
        self.scheduler = dispatcher.scheduler
        self.failures = Failures(service, dispatcher)
        self.is_async = all(handler.is_async for handler in dispatcher.subscription.handlers)
        self.handled = 0
        self._service = service
        self._subscription = dispatcher.subscription
        self._name = dispatcher.name
        self._pool = pool
        self._beginning = Beginning()
        self._decoder = Decoder(service, dispatcher.subscription, dispatcher.scheduler, pool)
        self._gate = None
        if dispatcher.subscription.limits:
            self._gate = Gate(dispatcher.subscription, self.scheduler, self._decoder, pool)
        self._run_sql = partial(run_on_pool, pool)
        self._new_transaction = new_transaction
        self._flusher = flusher
        self._step_store = step_store
        self._chain_reporter = chain_reporter
        self._process = dispatcher.presence.id
        self._shared_receipts = SharedReceipts(self._name, self._process, pool)
        self._pid = os.getpid()

    def run(self, job: Job, waits: bool = True) -> Callable[[], None] | None:
        """Call it in a fresh copy of the context variables.

        Unless it `waits`, it may return before the commit is known to have succeeded. The caller must then
        call the result.
        """
        slowdowns = self.dispatcher.slowdowns
        if slowdowns.types and slowdowns.postpones(job.deliveries[0], job.handler):
            self.scheduler.give_back_permit(job)
            if self.scheduler.end(job):
                self.failures.postpone(self._run_sql, job)
            return None
        current_service.set(self._service)
        job.waits_for_commit = waits
        contexts: list[HandlerContext] = []
        error = None
        try:
            try:
                self._attempt(job, contexts)
            except Refused as refused:
                if len(contexts) > 1:
                    raise
                self._answer_with_refusal(job, refused)
        except BaseException as raised:
            error = raised
        if job.permit is not None:
            pause = error.seconds if isinstance(error, RetryAfter) and error.pause_limit else None
            self.scheduler.give_back_permit(job, pause)
        if isinstance(error, Throttled):
            self._throttled(job)
            return None
        if job.shares_receipt and error is None:
            self._shared_receipts.add(job, contexts[0])
            return partial(self._write_shared_receipt, job)
        if job.transaction is not None and job.transaction.awaits_answer:
            return partial(self._settle, job, contexts, error)
        self._settle(job, contexts, error)
        return None

    def _write_shared_receipt(self, job: Job) -> None:
        if finished := self._shared_receipts.take_with(job):
            self._settle_together(finished)

    def _settle_together(self, finished: list[Finished]) -> None:
        error = self._shared_receipts.write(finished)
        if error is not None and len(finished) > 1 and self._is_superseded(error):
            # One of them has been dealt with elsewhere, which is no reason to run the others again.
            for one in finished:
                self._settle_together([one])
            return
        for job, context in finished:
            self._settle(job, [context], error)

    def _settle(self, job: Job, contexts: list[HandlerContext], error: BaseException | None) -> None:
        transaction = job.transaction
        assert transaction is not None
        if transaction.awaits_answer:
            try:
                transaction.read_answer()
            except Exception as raised:
                error = raised
            self._wake_relays(transaction)
        if job.is_lazy and self._flusher is not None:
            self._flusher.end_lazy_commit(job.handler.group, job.deliveries[0].seq)
        if contexts and (report_outcome := contexts[0].transaction.report_outcome):
            report_outcome(error)
        deliveries = [context.delivery for context in contexts] or job.deliveries[:1]
        if error is not None and not transaction.is_committed:
            self._failed(job, deliveries, error)
        else:
            if error is not None and error not in transaction.hook_errors:
                log_hook_error(error, "a middleware or listener")
            self._succeeded(job, deliveries)
        if self._chain_reporter.watched:
            self._chain_reporter.finished(context.correlation_id for context in contexts)
        if isinstance(error, KeyboardInterrupt):
            raise error

    def _attempt(self, job: Job, contexts: list[HandlerContext]) -> None:
        transaction = self._transaction_for(job)

        # 1. Decode, and pass the handler's limit. If a process has died with this message, first note
        #    that it starts again.
        if job.deliveries[0].suspicion:
            self._note_start(job.deliveries[0])
        handlers = self._decoder.decode(job, transaction, contexts)
        if self._gate is not None:
            self._gate.admit(job, contexts)

        with transaction:
            wanted = self._wanted(job.handler, transaction, contexts)
            if not wanted:
                transaction.commit(partial(self._commit, job, transaction, contexts))
                return
            context = wanted[0].for_batch(wanted) if job.handler.batch else wanted[0]
            current_cause.set(context.cause)
            if self._service.propagate_headers:
                current_headers.set(context.propagated_headers)
            if job.handler.middleware:
                self._handle_within_middleware(job, handlers, context, contexts)
            else:
                self._handle(job, handlers, context, contexts)

    def _handle(
        self, job: Job, handlers: tuple[Handler, ...], context: HandlerContext, contexts: list[HandlerContext]
    ) -> None:
        """`context` is what the handlers get, and `contexts` are all that the receipt is for."""
        transaction = context.transaction

        # 2. Run the handlers. The transaction begins when one of them first uses the database.
        self._call(job, handlers, transaction, context)

        # 3. Write the receipt, and 4. commit. The framework's own commit calls back for both,
        #    so that its listeners come before and after them as they would in a web request.
        transaction.commit(partial(self._commit, job, transaction, contexts))

        # 5. Run the commit hooks. A commit that has any has waited for the disk.
        transaction.run_hooks()

    def _handle_within_middleware(
        self, job: Job, handlers: tuple[Handler, ...], context: HandlerContext, contexts: list[HandlerContext]
    ) -> None:
        job.waits_for_commit = job.waits_for_commit or needs_outcome(job.handler.middleware)
        transaction, handle = context.transaction, partial(self._handle, job, handlers, context, contexts)
        if all(handler.is_async for handler in handlers):
            transaction.in_one_task(partial(run_within, job.handler.middleware, context, transaction, handle))
        else:
            run_within(job.handler.middleware, context, transaction, handle)

    def _commit(
        self, job: Job, transaction: HandlerTransaction, contexts: list[HandlerContext], has_hooks: bool
    ) -> None:
        must_wait = job.waits_for_commit or has_hooks or len(contexts) > 1
        # With no connection the handler has written nothing, so there is no effect to part from its receipt.
        if transaction.connection is None and not must_wait and self._shared_receipts.may_take(job):
            job.shares_receipt = True
            transaction.leave_commit_to_another()
            return

        sql, flusher, group = transaction.sql, self._flusher, job.handler.group
        has_backlog = self.scheduler.runnable > 0
        is_acted_on = has_hooks or transaction.has_written_messages
        may_be_lazy = has_backlog and not is_acted_on and len(contexts) == 1
        is_lazy = may_be_lazy and flusher is not None and flusher.begin_lazy_commit(group)
        # A transaction begun now would sit idle if the next handler, like this one, calls out first.
        connected_promptly = (transaction.first_used_at or 0.0) - job.called_at < _PROMPTLY
        is_wanted_at_once = (has_backlog and connected_promptly) or (self.is_async and self._pool.has_waiters)
        begin_next = is_wanted_at_once and not has_hooks

        deliveries, token = [context.delivery for context in contexts], job.claim.token
        checks_claim = transaction.must_check_claim(self._name, token)
        receipt = Receipt(self._name, deliveries, self._process, token, not is_lazy, checks_claim)
        job.committing_at, job.is_lazy = time.monotonic(), is_lazy
        # 3. The receipt deletes the inbox row. If another process got there first, nothing commits.
        last_statements = inbox.finish(sql, receipt)
        # 4. On PostgreSQL the receipt, the commit and the next begin share one round trip.
        transaction.send_commit(last_statements, begin_next, waits=must_wait)
        if flusher is not None and not has_backlog:
            flusher.hurry()
        self._wake_relays(transaction)

    def _wake_relays(self, transaction: HandlerTransaction) -> None:
        if transaction.has_written_messages and transaction.is_committed:
            for wake_relay in (self._service.wake_relay, *transaction.wake_relays.values()):
                wake_relay()

    def _transaction_for(self, job: Job) -> HandlerTransaction:
        transaction = job.transaction = self._new_transaction(self._pool, job.ready_at)
        transaction.step_store = self._step_store
        if job.ended_at is not None:  # the watchdog came before there was a transaction to abort
            transaction.refusal = ENDED
        return transaction

    def _note_start(self, delivery: Delivery) -> None:
        """It is committed before the handler runs, so that it outlives the process."""
        if delivery.suspicion in (Suspicion.CLAIMED, Suspicion.LIKELY):
            started = Suspicion.STARTED if delivery.suspicion == Suspicion.CLAIMED else Suspicion.ALONE
            self._run_sql(inbox.set_suspicion, self._name, [delivery], started)

    def _call(
        self,
        job: Job,
        handlers: tuple[Handler, ...],
        transaction: HandlerTransaction,
        context: HandlerContext,
    ) -> None:
        for number, handler in enumerate(handlers):
            argument = [one.message for one in context.each] if handler.batch else context.message
            context.handler_number = number
            transaction.require_usable()
            job.handler, job.called_at = handler, time.monotonic()
            try:
                transaction.call(handler, argument, context)
            finally:
                if os.getpid() != self._pid:
                    os._exit(0)  # the handler forked, and its child must not go on as a second worker
                if transaction.steps is not None:
                    transaction.steps.require_sound()

    def _wanted(
        self, handler: Handler, transaction: HandlerTransaction, contexts: list[HandlerContext]
    ) -> list[HandlerContext]:
        """The others get a receipt, and neither handlers nor middleware see them."""
        if self._subscription.starts_now:
            contexts = [context for context in contexts if not self._beginning.is_after(context)]
        if handler.revision or Refusal in handler.contracts:
            return [context for context in contexts if self._is_wanted(transaction, handler, context)]
        return contexts

    def _is_wanted(self, transaction: HandlerTransaction, handler: Handler, context: HandlerContext) -> bool:
        if type(context.message) is Refusal:
            return bool(context.command_id)  # another sender's command may have the id of one of ours
        key = context.delivery.key
        if handler.revision is None or key is None:
            return True
        return revisions.advance(transaction.sql, self._name, key, getattr(context.message, handler.revision))

    def _answer_with_refusal(self, job: Job, refused: Refused) -> None:
        """The handler's work has been undone. A new transaction holds only the answer and the receipt."""
        transaction = refused.context.transaction = self._transaction_for(job)
        with transaction:
            transaction.write(refused.answer.write)
            command = refused.context.delivery
            transaction.write(lambda sql: inbox.note(sql, self._name, command.seq, 0, REFUSED_BY_HANDLER))
            transaction.commit(partial(self._commit, job, transaction, [refused.context]))

    def _throttled(self, job: Job) -> None:
        """Nothing has run. The scheduler puts the message in its limit's line."""
        job.is_throttled, first = True, job.deliveries[0]
        if not self.scheduler.end(job):
            return
        if first.suspicion:
            with suppress(Exception):  # at worst it is taken to have been running at the next death
                self._run_sql(inbox.set_suspicion, self._name, [first], first.suspicion)
        self.scheduler.finish(job, time.monotonic(), put_back=job.deliveries)
        self.dispatcher.refill()

    def _succeeded(self, job: Job, handled: list[Delivery]) -> None:
        dispatcher = self.dispatcher
        self.handled += len(handled)
        if self._service.observer is not None:
            self._service.observer.finished(self._name, handled, [])
        if not self.scheduler.end(job):
            return
        if self.failures.interruptions:
            self.failures.interruptions.pop(handled[0].id, None)
        left_out = []
        if len(handled) < len(job.deliveries):
            seqs = {delivery.seq for delivery in handled}
            left_out = [delivery for delivery in job.deliveries if delivery.seq not in seqs]
        self.scheduler.finish(job, job.committing_at, put_back=left_out)
        if held := [one for one in handled if one.hold is not None]:
            dispatcher.release_keys(held)
        if dispatcher.slowdowns.note_success(job.handler, handled):
            dispatcher.hurry()
        dispatcher.refill()

    def _failed(self, job: Job, failed: list[Delivery], error: BaseException) -> None:
        if not self.scheduler.end(job):
            return
        if self._is_superseded(error):
            self.failures.read_again(job)
            return
        if isinstance(error, Unreadable) and self._subscription.skips(failed[0].type):
            self._drop(job, failed[0])
            return
        cause = str(error) if isinstance(error, Unreadable) else error
        self.failures.settle(self._run_sql, job, failed, self._outcome_of(job, error), cause)

    def _is_superseded(self, error: BaseException) -> bool:
        return isinstance(error, Superseded) or self._service.database.dialect.is_superseded(error)

    def _drop(self, job: Job, delivery: Delivery) -> None:
        """Intake drops most skipped types. A replay, and a relay with no broker, put them in the inbox."""
        with suppress(DatabaseError):  # it is still in the inbox then, and comes up again
            self._run_sql(dropped.drop_stored, self._name, delivery)
        self.failures.read_again(job)

    def _outcome_of(self, job: Job, error: BaseException) -> Outcome:
        """What happened to the connection counts before the error, since a handler may have hidden that."""
        dialect, transaction = self._service.database.dialect, job.transaction
        assert transaction is not None
        if transaction.could_not_connect or (isinstance(error, ConnectionLost) and self._pool.problem):
            return Outcome.NO_CONNECTION
        if dialect.is_idle_timeout(error) or transaction.outlasted_idle_limit:
            return Outcome.RAISED
        if dialect.is_stale_connection(error):
            self._pool.replace_all()
            return Outcome.INTERRUPTED
        if transaction.lost_connection or isinstance(error, ConnectionLost) or dialect.is_conflict(error):
            return Outcome.INTERRUPTED
        if isinstance(error, Unreadable):
            return Outcome.UNREADABLE
        if isinstance(error, RetryAfter):
            return Outcome.ASKED_TO_WAIT
        return Outcome.REJECTED if isinstance(error, Reject) else Outcome.RAISED
