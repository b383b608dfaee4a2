//! Slowing the logins of a source that gives wrong passwords.
//!
//! A login waits for as long as the guesses before it say, whether its own password is right or
//! wrong. Otherwise silence would be the answer, and a guesser need not wait for it. Only so many of
//! a source's logins wait at once, which bounds what parallel attempts learn.
//!
//! Others may share the guesser's address, so as little as possible counts against them. Say a
//! source has tried 50 passwords for `ann` and 9 for `bob`. Then 51 guesses count against a login as
//! `ann`, one of them for the other name, and 2 against one as `carol`. A password that is tried
//! again, as by clients that have an outdated one, is no new guess.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use hashbrown::HashMap;
use sha2::{Digest, Sha256};

use crate::base::limits::{
    DELAYED_LOGINS_MAX, GUESS_DELAY_MS, GUESS_REPEAT_MS, GUESS_WINDOW_MS, GUESSES_FREE, GUESSES_MAX,
};

/// An IPv4 address, or an IPv6 network of 64 bits, in which a host can take any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Source(IpAddr);

impl From<IpAddr> for Source {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }
}

/// Stands for a name or a password, whatever its length.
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
    source: Source,
    name: Fingerprint,
    password: Fingerprint,
}

impl FailedLogin {
    pub fn new(address: IpAddr, name: &[u8], password: &[u8]) -> Self {
        let [name, password] = [name, password].map(Fingerprint::of);
        Self { source: address.into(), name, password }
    }
}

/// How long a login's answer is held back. It takes one of its source's places until it is dropped.
#[derive(Debug)]
pub struct Delay {
    pub ms: u64,
    _place: Arc<()>,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub delay: Option<Delay>,
    /// The guess, if it has been counted. The other shards are to count it too.
    pub news: Option<FailedLogin>,
}

/// The source has no place left. The login must be refused without a word on its password.
#[derive(Debug, thiserror::Error)]
#[error("too many wrong passwords come from this address; try again in a few seconds")]
pub struct TooManyGuesses;

pub struct LoginThrottle {
    /// The sum of all that `advance` was given, so no step of the clock makes a guess last.
    now_ms: u64,
    /// Each with the time at which it is forgotten, in that order.
    recent: VecDeque<(u64, FailedLogin)>,
    /// The same guesses by source and name. No entry is empty.
    passwords: HashMap<Source, HashMap<Fingerprint, Vec<Fingerprint>>>,
    /// Each [`Delay`] holds a clone.
    places: HashMap<Source, Arc<()>>,
    places_max: usize,
}

impl LoginThrottle {
    /// For one of so many shards, to which a source's connections are dealt in turn.
    pub fn new(shards: u16) -> Self {
        Self {
            now_ms: 0,
            recent: VecDeque::new(),
            passwords: HashMap::new(),
            places: HashMap::new(),
            places_max: DELAYED_LOGINS_MAX.div_ceil(shards.into()),
        }
    }

    pub fn advance(&mut self, elapsed_ms: u64) {
        self.now_ms += elapsed_ms;
        while self.recent.front().is_some_and(|&(end_ms, _)| end_ms <= self.now_ms) {
            self.forget_oldest();
        }
        self.places.retain(|_, place| Arc::strong_count(place) > 1);
    }

    /// Judges a login by password. `wrong` is that password, unless it is right.
    pub fn judge(
        &mut self,
        address: IpAddr,
        name: &[u8],
        wrong: Option<&[u8]>,
    ) -> Result<Verdict, TooManyGuesses> {
        let source = address.into();
        let delay_ms = self.delay_ms(source, name);
        let delay = (delay_ms > 0).then(|| self.delay(source, delay_ms)).transpose()?;
        // At the longest delay, a further guess would take memory and change nothing.
        let Some(password) = wrong.filter(|_| delay_ms < GUESS_WINDOW_MS) else {
            return Ok(Verdict { delay, news: None });
        };
        let guess = FailedLogin::new(address, name, password);
        Ok(match self.count(guess) {
            true => Verdict { delay, news: Some(guess) },
            false => {
                let delay = delay.or_else(|| self.delay(source, GUESS_REPEAT_MS).ok());
                Verdict { delay, news: None }
            }
        })
    }

    /// Returns whether it is new.
    pub fn count(&mut self, guess: FailedLogin) -> bool {
        let tried = self.passwords.entry(guess.source).or_default().entry(guess.name).or_default();
        if tried.contains(&guess.password) {
            return false;
        }
        tried.push(guess.password);
        if self.recent.len() == GUESSES_MAX {
            self.forget_oldest();
        }
        self.recent.push_back((self.now_ms + GUESS_WINDOW_MS, guess));
        true
    }

    fn delay_ms(&self, source: Source, name: &[u8]) -> u64 {
        let Some(names) = self.passwords.get(&source) else { return 0 };
        let further = names.get(&Fingerprint::of(name)).map_or(0, |tried| tried.len() - 1);
        let counted = ((names.len() + further) as u64).saturating_sub(GUESSES_FREE);
        (counted * GUESS_DELAY_MS).min(GUESS_WINDOW_MS)
    }

    fn delay(&mut self, source: Source, ms: u64) -> Result<Delay, TooManyGuesses> {
        let place = self.places.entry(source).or_default();
        let taken = Arc::strong_count(place) - 1;
        (taken < self.places_max).then(|| Delay { ms, _place: place.clone() }).ok_or(TooManyGuesses)
    }

    fn forget_oldest(&mut self) {
        let Some((_, FailedLogin { source, name, password })) = self.recent.pop_front() else {
            return;
        };
        let names = self.passwords.get_mut(&source).expect("a recent guess is listed");
        let tried = names.get_mut(&name).expect("a recent guess is listed");
        tried.retain(|it| *it != password);
        if tried.is_empty() {
            names.remove(&name);
        }
        if names.is_empty() {
            self.passwords.remove(&source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFICE: &str = "192.0.2.1";

    fn attempt(guesses: &mut LoginThrottle, from: &str, name: &str, wrong: Option<&str>) -> u64 {
        let verdict =
            guesses.judge(from.parse().unwrap(), name.as_bytes(), wrong.map(str::as_bytes));
        verdict.unwrap().delay.map_or(0, |delay| delay.ms)
    }

    /// After so many wrong passwords for ann, from a guesser that waits for no answer.
    fn after(count: usize, from: &str) -> LoginThrottle {
        let mut guesses = LoginThrottle::new(1);
        (0..count).for_each(|n| _ = attempt(&mut guesses, from, "ann", Some(&n.to_string())));
        guesses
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
    fn other_users_and_other_sources_do_not_wait() {
        let mut guesses = after(1000, OFFICE);
        assert_eq!(attempt(&mut guesses, OFFICE, "bob", None), 0);
        assert_eq!(attempt(&mut guesses, "192.0.2.2", "ann", None), 0);
    }

    #[test]
    fn one_password_for_many_names_is_slowed_too() {
        let mut guesses = LoginThrottle::new(1);
        (0..55).for_each(|n| _ = attempt(&mut guesses, OFFICE, &n.to_string(), Some("123456")));
        assert_eq!(attempt(&mut guesses, OFFICE, "ann", None), 1000);
    }

    #[test]
    fn an_outdated_password_slows_only_the_clients_that_have_it() {
        let mut guesses = after(1, OFFICE);
        for _ in 0..1000 {
            assert_eq!(attempt(&mut guesses, OFFICE, "ann", Some("0")), GUESS_REPEAT_MS);
        }
        assert_eq!(attempt(&mut guesses, OFFICE, "ann", None), 0);
    }

    #[test]
    fn an_ipv6_network_is_one_source_and_mapped_addresses_are_not() {
        assert!(attempt(&mut after(9, "2001:db8::1"), "2001:db8::2", "ann", None) > 0);
        assert_eq!(attempt(&mut after(9, "::ffff:192.0.2.1"), "::ffff:192.0.2.2", "ann", None), 0);
    }

    #[test]
    fn only_so_many_logins_wait_at_once_and_one_that_leaves_frees_its_place() {
        let (mut guesses, office) = (after(9, OFFICE), OFFICE.parse().unwrap());
        let mut waiting: Vec<_> =
            (0..DELAYED_LOGINS_MAX).map(|_| guesses.judge(office, b"ann", None).unwrap()).collect();
        assert!(guesses.judge(office, b"ann", None).is_err());
        assert!(guesses.judge(office, b"ann", Some(b"new")).is_err());
        assert!(guesses.judge(office, b"bob", None).is_ok());
        waiting.pop();
        assert!(guesses.judge(office, b"ann", None).is_ok());
    }

    #[test]
    fn guesses_are_bounded_in_number_and_leave_nothing_behind() {
        let mut guesses = after(9, OFFICE);
        for address in 0..2 * GUESSES_MAX as u32 {
            guesses.count(FailedLogin::new(address.to_be_bytes().into(), b"ann", b"wrong"));
        }
        guesses.advance(GUESS_WINDOW_MS - 1);
        assert_eq!((guesses.recent.len(), guesses.passwords.len()), (GUESSES_MAX, GUESSES_MAX));
        guesses.advance(1);
        assert!(guesses.passwords.is_empty() && guesses.places.is_empty());
    }
}
