//! What is stored of a dead letter's death.

use serde::{Deserialize, Serialize};

use super::record::DeathReason;

/// It is stored as one byte: the reason's index, and a flag above that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub struct Death {
    pub reason: DeathReason,
    /// The queue's strategy at that moment, which no later policy changes.
    pub is_at_least_once: bool,
}

const AT_LEAST_ONCE: u8 = 0x40;

impl From<Death> for u8 {
    fn from(death: Death) -> Self {
        death.reason as u8 | if death.is_at_least_once { AT_LEAST_ONCE } else { 0 }
    }
}

impl TryFrom<u8> for Death {
    type Error = &'static str;

    fn try_from(byte: u8) -> Result<Self, Self::Error> {
        let reason = DeathReason::ALL.into_iter().find(|&it| it as u8 == byte & !AT_LEAST_ONCE);
        let reason = reason.ok_or("unknown reason of death")?;
        Ok(Self { reason, is_at_least_once: byte & AT_LEAST_ONCE != 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bare_reason_of_format_1_is_read_as_a_death() {
        for reason in DeathReason::ALL {
            let stored = postcard::to_io(&reason, Vec::new()).unwrap();
            assert_eq!(
                postcard::from_bytes(&stored),
                Ok(Death { reason, is_at_least_once: false })
            );
        }
    }
}
