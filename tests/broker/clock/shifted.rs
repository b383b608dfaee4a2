//! Preloaded into the broker, this shifts its time of day by `SHIFT_SECONDS`.

#[repr(C)]
pub struct Time {
    seconds: i64,
    nanoseconds: i64,
}

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const std::ffi::c_char) -> extern "C" fn(i32, &mut Time) -> i32;
}

const NEXT_LIBRARY: isize = -1;
const REALTIME: i32 = 0;

#[unsafe(no_mangle)]
pub extern "C" fn clock_gettime(clock: i32, time: &mut Time) -> i32 {
    // SAFETY: the C library has this function, with this signature.
    let status = unsafe { dlsym(NEXT_LIBRARY, c"clock_gettime".as_ptr()) }(clock, time);
    if clock == REALTIME {
        time.seconds += env!("SHIFT_SECONDS").parse::<i64>().unwrap();
    }
    status
}
