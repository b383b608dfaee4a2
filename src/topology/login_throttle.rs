//! Slowing the logins from an address that gives wrong passwords.
//!
//! A login waits for as long as the failures before it say, whether its own password is right or
//! wrong. If only wrong ones waited, an attacker could take silence for "wrong" and try the next at
//! once. For the same reason no password passes sooner because it has been right before.
//!
//! No login is turned away for want of a place, so an attacker cannot keep a user out by taking
//! them all. Each guess costs it a connection for the whole wait. Beyond [`DELAYED_LOGINS_MAX`]
//! connections it gains no more answers: with twice that many waiting, each has an even chance of
//! being told its outcome, which it learns only when the wait is over.
//!
//! Others may share the attacker's address, so as little as possible counts against them. Say an
//! address has tried 50 passwords for `ann` and 9 for `bob`. Then 51 failures count against a login
//! as `ann`, one of them for the other name, and 2 against one as `carol`. A password that is tried
//! again, as by clients that have an outdated one, is no new failure.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use hashbrown::HashMap;
use sha2::{Digest, Sha256};

use crate::base::limits::{
    DELAYED_LOGINS_MAX, GUESS_DELAY_MS, GUESS_REPEAT_MS, GUESS_WINDOW_MS, GUESSES_FREE, GUESSES_MAX,
};

/// Where logins come from: an IPv4 address, or an IPv6 /64, in which a host can take any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ClientNetwork(IpAddr);

impl From<IpAddr> for ClientNetwork {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }
}

/// A short hash that stands for a user name or a password, whatever its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Fingerprint([u8; 8]);

impl Fingerprint {
    fn of(bytes: &[u8]) -> Self {
        Self(*Sha256::digest(bytes).first_chunk().expect("a digest has 32 bytes"))
    }
}

/// A wrong password, and who gave it for whom.
#[derive(Clone, Copy, Debug)]
pub struct FailedLogin {
    network: ClientNetwork,
    name: Fingerprint,
    password: Fingerprint,
}

impl FailedLogin {
    pub fn new(address: IpAddr, name: &[u8], password: &[u8]) -> Self {
        let [name, password] = [name, password].map(Fingerprint::of);
        Self { network: address.into(), name, password }
    }
}

/// How long a login's reply is held back. The login counts as waiting until this is dropped.
#[derive(Debug)]
pub struct LoginDelay {
    pub ms: u64,
    waiting: Waiting,
    /// How many logins waited when this one began to, itself included.
    first_count: usize,
    /// The login is told its outcome unless more than this many wait. It is drawn by lot.
    count_max: usize,
}

impl LoginDelay {
    /// Ends the wait, and says whether the login may be told its outcome.
    pub fn end(self) -> Result<(), TooManyFailedLogins> {
        let count = self.first_count.max(self.waiting.count());
        (count <= self.count_max).then_some(()).ok_or(TooManyFailedLogins)
    }
}

/// The logins of one network that wait under one name. The throttle and each of them hold a clone.
#[derive(Clone, Debug, Default)]
struct Waiting(Arc<()>);

impl Waiting {
    fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

#[derive(Debug, Default)]
pub struct LoginDecision {
    pub delay: Option<LoginDelay>,
    /// Set if the login has failed with a password not seen lately. Other shards must record it
    /// too.
    pub new_failure: Option<FailedLogin>,
}

/// So many logins of the network wait under this name that lots were drawn, and this one lost. It
/// must be refused without telling whether its password was right.
#[derive(Debug, thiserror::Error)]
#[error(
    "too many wrong passwords come from this address for this user; try again in a few seconds"
)]
pub struct TooManyFailedLogins;

pub struct LoginThrottle {
    /// The sum of all that `advance` was given, so that setting the clock has no effect here.
    now_ms: u64,
    /// Each failure with the time at which it is forgotten, in that order.
    recent: VecDeque<(u64, FailedLogin)>,
    /// The same failures by network and name. No entry is empty.
    passwords: HashMap<ClientNetwork, HashMap<Fingerprint, Vec<Fingerprint>>>,
    waiting: HashMap<(ClientNetwork, Fingerprint), Waiting>,
    answers_max: usize,
    /// A lot is the keyed hash of its number, so that a client cannot foresee it.
    lots: RandomState,
    lots_drawn: u64,
}

impl LoginThrottle {
    /// The throttle of one shard. Connections are spread evenly, so each shard gives its share of
    /// the answers.
    pub fn new(shards: u16) -> Self {
        Self {
            now_ms: 0,
            recent: VecDeque::new(),
            passwords: HashMap::new(),
            waiting: HashMap::new(),
            answers_max: DELAYED_LOGINS_MAX.div_ceil(shards.into()),
            lots: RandomState::default(),
            lots_drawn: 0,
        }
    }

    pub fn advance(&mut self, elapsed_ms: u64) {
        self.now_ms += elapsed_ms;
        while self.recent.front().is_some_and(|&(end_ms, _)| end_ms <= self.now_ms) {
            self.forget_oldest();
        }
        self.waiting.retain(|_, waiting| waiting.count() > 0);
    }

    /// Decides how long a login waits. `wrong` is its password if that is wrong, and else `None`.
    pub fn check(&mut self, address: IpAddr, name: &[u8], wrong: Option<&[u8]>) -> LoginDecision {
        let network = address.into();
        let mut delay_ms = self.delay_ms(network, name);
        // At the longest delay, a further failure would take memory and change nothing.
        let wrong = wrong.filter(|_| delay_ms < GUESS_WINDOW_MS);
        let failure = wrong.map(|password| FailedLogin::new(address, name, password));
        let new_failure = failure.filter(|&it| self.record(it));
        if delay_ms == 0 && failure.is_some() && new_failure.is_none() {
            delay_ms = GUESS_REPEAT_MS;
        }
        let delay = (delay_ms > 0).then(|| self.delay(network, name, delay_ms));
        LoginDecision { delay, new_failure }
    }

    /// Remembers a failure. Returns whether it is new.
    pub fn record(&mut self, failure: FailedLogin) -> bool {
        let tried =
            self.passwords.entry(failure.network).or_default().entry(failure.name).or_default();
        if tried.contains(&failure.password) {
            return false;
        }
        tried.push(failure.password);
        if self.recent.len() == GUESSES_MAX {
            self.forget_oldest();
        }
        self.recent.push_back((self.now_ms + GUESS_WINDOW_MS, failure));
        true
    }

    fn delay_ms(&self, network: ClientNetwork, name: &[u8]) -> u64 {
        let Some(names) = self.passwords.get(&network) else { return 0 };
        let further = names.get(&Fingerprint::of(name)).map_or(0, |tried| tried.len() - 1);
        let counted = ((names.len() + further) as u64).saturating_sub(GUESSES_FREE);
        (counted * GUESS_DELAY_MS).min(GUESS_WINDOW_MS)
    }

    fn delay(&mut self, network: ClientNetwork, name: &[u8], ms: u64) -> LoginDelay {
        let waiting = self.waiting.entry((network, Fingerprint::of(name))).or_default().clone();
        self.lots_drawn += 1;
        // The lot is from 0 to 1, so of `count` logins about `answers_max` have a `count_max` that high.
        let lot = self.lots.hash_one(self.lots_drawn) as f64 / u64::MAX as f64;
        let count_max = (self.answers_max as f64 / lot) as usize;
        LoginDelay { ms, first_count: waiting.count(), waiting, count_max }
    }

    fn forget_oldest(&mut self) {
        let Some((_, FailedLogin { network, name, password })) = self.recent.pop_front() else {
            return;
        };
        let names = self.passwords.get_mut(&network).expect("a recent failure is listed");
        let tried = names.get_mut(&name).expect("a recent failure is listed");
        tried.retain(|it| *it != password);
        if tried.is_empty() {
            names.remove(&name);
        }
        if names.is_empty() {
            self.passwords.remove(&network);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFICE: &str = "192.0.2.1";

    fn attempt(throttle: &mut LoginThrottle, from: &str, name: &str, wrong: Option<&str>) -> u64 {
        let decision =
            throttle.check(from.parse().unwrap(), name.as_bytes(), wrong.map(str::as_bytes));
        decision.delay.map_or(0, |delay| delay.ms)
    }

    /// After so many wrong passwords for ann, from a guesser that waits for no answer.
    fn after(count: usize, from: &str) -> LoginThrottle {
        let mut throttle = LoginThrottle::new(1);
        (0..count).for_each(|n| _ = attempt(&mut throttle, from, "ann", Some(&n.to_string())));
        throttle
    }

    /// How many of so many logins that wait together are told their outcome.
    fn told_of(count: usize, throttle: &mut LoginThrottle) -> usize {
        let log_in = |_| throttle.check(OFFICE.parse().unwrap(), b"ann", None).delay.unwrap();
        let waiting: Vec<_> = (0..count).map(log_in).collect();
        waiting.into_iter().flat_map(LoginDelay::end).count()
    }

    #[test]
    fn a_right_password_waits_exactly_as_long_as_a_wrong_one() {
        for (count, delay_ms) in [(5, 0), (6, GUESS_DELAY_MS), (55, 1000), (9999, GUESS_WINDOW_MS)]
        {
            for wrong in [None, Some("new")] {
                assert_eq!(attempt(&mut after(count, OFFICE), OFFICE, "ann", wrong), delay_ms);
            }
        }
    }

    #[test]
    fn other_users_and_other_networks_do_not_wait() {
        let mut throttle = after(1000, OFFICE);
        assert_eq!(attempt(&mut throttle, OFFICE, "bob", None), 0);
        assert_eq!(attempt(&mut throttle, "192.0.2.2", "ann", None), 0);
    }

    #[test]
    fn one_password_for_many_names_is_slowed_too() {
        let mut throttle = LoginThrottle::new(1);
        (0..55).for_each(|n| _ = attempt(&mut throttle, OFFICE, &n.to_string(), Some("123456")));
        assert_eq!(attempt(&mut throttle, OFFICE, "ann", None), 1000);
    }

    #[test]
    fn an_outdated_password_slows_only_the_clients_that_have_it() {
        let mut throttle = after(1, OFFICE);
        for _ in 0..1000 {
            assert_eq!(attempt(&mut throttle, OFFICE, "ann", Some("0")), GUESS_REPEAT_MS);
        }
        assert_eq!(attempt(&mut throttle, OFFICE, "ann", None), 0);
    }

    #[test]
    fn an_ipv6_network_is_one_client_and_mapped_addresses_are_not() {
        assert!(attempt(&mut after(9, "2001:db8::1"), "2001:db8::2", "ann", None) > 0);
        assert_eq!(attempt(&mut after(9, "::ffff:192.0.2.1"), "::ffff:192.0.2.2", "ann", None), 0);
    }

    #[test]
    fn up_to_the_limit_every_login_that_has_waited_is_told_its_outcome() {
        assert_eq!(told_of(DELAYED_LOGINS_MAX, &mut after(9, OFFICE)), DELAYED_LOGINS_MAX);
    }

    #[test]
    fn more_logins_at_once_earn_no_more_answers_and_those_that_have_left_do_not_count() {
        let throttle = &mut after(9, OFFICE);
        // About 1.4 times the limit are told, and chance moves that by a few hundredths.
        let told = told_of(16 * DELAYED_LOGINS_MAX, throttle);
        assert!((DELAYED_LOGINS_MAX..2 * DELAYED_LOGINS_MAX).contains(&told), "{told}");
        assert_eq!(told_of(1, throttle), 1);
    }

    #[test]
    fn a_login_that_comes_last_has_the_same_chance_as_those_that_wait() {
        let (mut throttle, office) = (after(9, OFFICE), OFFICE.parse().unwrap());
        let mut log_in = || throttle.check(office, b"ann", None).delay.unwrap();
        let _waiting: Vec<_> = (0..2 * DELAYED_LOGINS_MAX).map(|_| log_in()).collect();
        let told = (0..1000).filter(|_| log_in().end().is_ok()).count();
        assert!((350..650).contains(&told), "{told}");
    }

    #[test]
    fn guesses_at_other_names_lock_nobody_out_and_earn_no_fast_answer() {
        let (mut throttle, office) = (LoginThrottle::new(1), OFFICE.parse().unwrap());
        let _waiting: Vec<_> = (0..4 * DELAYED_LOGINS_MAX)
            .map(|n| throttle.check(office, n.to_string().as_bytes(), Some(b"bad")))
            .collect();
        for wrong in [None, Some("bad")] {
            assert_eq!(attempt(&mut throttle, OFFICE, "app", wrong), GUESS_WINDOW_MS);
        }
    }

    #[test]
    fn failures_are_bounded_in_number_and_leave_nothing_behind() {
        let mut throttle = after(9, OFFICE);
        for address in 0..2 * GUESSES_MAX as u32 {
            throttle.record(FailedLogin::new(address.to_be_bytes().into(), b"ann", b"wrong"));
        }
        throttle.advance(GUESS_WINDOW_MS - 1);
        assert_eq!((throttle.recent.len(), throttle.passwords.len()), (GUESSES_MAX, GUESSES_MAX));
        throttle.advance(1);
        assert!(throttle.passwords.is_empty() && throttle.waiting.is_empty());
    }
}
