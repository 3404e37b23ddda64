// The few order statistics that the noise model needs.
#pragma once

#include <vector>

namespace gradparity::noise {

// The number of standard deviations that a normal variable exceeds with this probability, which is below a half.
double normal_quantile(double tail);

// The root mean square of `count` standard normal variables, at the quantile that lies `z` deviations out.
double root_mean_square_quantile(double count, double z);

double median(std::vector<double> values);  // 0 of none

}  // namespace gradparity::noise
