//! How [`Ranges`] are stored: the plain ranges, the count of all numbers, and then the pages, if
//! the ranges fall short of that count.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::ser::SerializeTuple;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Ranges;
use super::page::{PAGE_NUMBERS, Page};

struct Bits(Vec<u8>);

impl Serialize for Bits {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

/// A page's values. One may take no bytes, so the end of the input does not bound their number.
struct Values<V>(Vec<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for Values<V> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "at most {PAGE_NUMBERS} values")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut values: A) -> Result<Self, A::Error> {
        while let Some(value) = values.next_element()? {
            if self.0.len() == PAGE_NUMBERS as usize {
                return Err(Error::invalid_length(self.0.len() + 1, &self));
            }
            self.0.push(value);
        }
        Ok(self)
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Values<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<V: Copy + PartialEq + Serialize> Serialize for Page<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (start, values, bits) = self.encode();
        (start, values, Bits(bits)).serialize(serializer)
    }
}

impl<'de, V: Copy + PartialEq + Deserialize<'de>> Deserialize<'de> for Page<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (start, Values(values), bits) = Deserialize::deserialize(deserializer)?;
        Self::decode(start, values, bits).ok_or_else(|| Error::custom("a malformed page"))
    }
}

impl<V: Copy + PartialEq + Serialize> Serialize for Ranges<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_tuple(2 + usize::from(self.pages.is_some()))?;
        fields.serialize_element(&Vec::from_iter(self.plain.after(0)))?;
        fields.serialize_element(&self.count)?;
        if self.pages.is_some() {
            fields.serialize_element(&Vec::from_iter(self.pages_within(0..u64::MAX)))?;
        }
        fields.end()
    }
}

struct Fields<V>(PhantomData<V>);

impl<'de, V: Copy + PartialEq + Deserialize<'de>> Visitor<'de> for Fields<V> {
    type Value = Ranges<V>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("ranges of numbers")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Ranges<V>, A::Error> {
        let missing = |index| Error::invalid_length(index, &self);
        let plain: Vec<(u64, (u64, V))> = fields.next_element()?.ok_or_else(|| missing(0))?;
        let count = fields.next_element()?.ok_or_else(|| missing(1))?;
        let (mut ranges, mut paged_count) = (Ranges { count, ..Ranges::default() }, count);
        for (end, (start, value)) in plain {
            paged_count = paged_count.saturating_sub(end.saturating_sub(start));
            ranges.plain.insert(end, (start, value));
        }
        if paged_count > 0 {
            let pages: Vec<Page<V>> = fields.next_element()?.ok_or_else(|| missing(2))?;
            pages.into_iter().for_each(|page| ranges.insert_page(page));
        }
        Ok(ranges)
    }
}

impl<'de, V: Copy + PartialEq + Deserialize<'de>> Deserialize<'de> for Ranges<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(3, Fields(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn ranges_without_pages_are_stored_as_a_map_and_a_count() {
        let mut ranges = Ranges::default();
        [3..5, 9..10].into_iter().for_each(|seqs| ranges.set(seqs, 7_u32));
        let map = BTreeMap::from([(5_u64, (3_u64, 7_u32)), (10, (9, 7))]);
        let stored = postcard::to_io(&(map, 3_u64), Vec::new()).unwrap();
        assert_eq!(postcard::to_io(&ranges, Vec::new()).unwrap(), stored);
        assert!(postcard::from_bytes::<Ranges<u32>>(&stored).unwrap().iter().eq(ranges.iter()));
    }

    #[test]
    fn a_page_that_claims_endless_values_is_refused() {
        let stored = postcard::to_io(&(0_u64, u64::MAX), Vec::new()).unwrap();
        assert!(postcard::from_bytes::<Page<()>>(&stored).is_err());
    }
}
